"""Targets from NumPyro models.

The model is only ever traced, never run eagerly, which would compile each operation on its own.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from jaxsample._core.numerics.float64 import can_turn_to_float64, kept_wide, widening
from jaxsample._core.numerics.narrowing import NeedsFloat64
from jaxsample._core.struct import static
from jaxsample._core.tracing.dependence import reads_arguments
from jaxsample._core.tracing.fingerprint import literals_of
from jaxsample._core.tracing.functions import TracedFunction, evaluate, trace_function
from jaxsample._core.tracing.jaxprs import UntraceableError
from jaxsample.targets._call import Call, Site
from jaxsample.targets._log_space import FEWER_DIGITS
from jaxsample.targets._model_runs import ModelRuns, log_prob
from jaxsample.targets._rescaling import Rescaling, StandIn
from jaxsample.targets._sites import Sites, find_sites
from jaxsample.targets._target import (
    Source,
    Target,
    as_float64,
    require_same_in_float64,
    trace_precisely,
)


class Model(Source):
    """A model with its arguments and its sites."""

    BOUNDS_MAY_MOVE: ClassVar = True
    pointwise: TracedFunction | None
    call: Call
    sites: Sites = static()

    @property
    def _runs(self) -> ModelRuns:
        return ModelRuns(self.call, self.sites, {})

    def unconstrain(self, target: Target, values: PyTree, name: str) -> PyTree:
        self._check_values(target, values, name)
        return self._runs.unconstrain(values, target.centre)

    def latent(self, values: PyTree) -> PyTree:
        return {name: values[name] for name in self.sites.latent}

    def log_jacobian(self, position: PyTree) -> Array | float:
        return self._runs.log_jacobian(position)

    def prior(self, name: str) -> tuple[Callable[[Array], PyTree], Callable[[PyTree], Array]]:
        advice = "Give ParallelTempering a reference, or temper a prior and a log_likelihood."
        if self.sites.discrete:
            raise ValueError(f"The prior is not known, as discrete sites are summed out. {advice}")

        def sample(key: Array) -> PyTree:
            try:
                return self._runs.draw(key)
            except NotImplementedError:
                raise ValueError(f"The model's prior is improper. {advice}") from None

        return sample, lambda position: self._runs.log_prior(position)

    def blame(self, target: Target) -> str:
        def finite_sites(position: dict[str, Array]) -> dict[str, Array]:
            trace = self._runs.given(target.to_values(position))
            samples = {name: site for name, site in trace.items() if site["type"] == "sample"}
            return {name: jnp.isfinite(log_prob(site)).all() for name, site in samples.items()}

        # Traced, as NumPyro would raise at the first bad parameter without naming its site.
        finite = evaluate(trace_function("the model", finite_sites, target.centre), target.centre)
        if not (broken := [repr(name) for name in finite if not finite[name]]):
            return ""
        return (
            f"The log probability is not finite at site {', '.join(broken)}: look for NaN in its "
            "data, and for observations outside its support."
        )

    def log_likelihood(self, draw: dict[str, Array]) -> dict[str, Array]:
        """The pointwise log likelihood of each observed site, for one draw."""
        if self.pointwise is None:
            raise ValueError(
                "Pointwise log likelihoods are not available, because the discrete sites "
                f"{self.sites.discrete} were summed out. Pass a function of one draw as "
                "log_likelihood, or write a mixture as a MixtureSameFamily."
            )
        return self.pointwise({name: draw[name] for name in self.sites.latent})

    def _check_values(self, target: Target, values: PyTree, name: str) -> None:
        if not isinstance(values, dict):
            raise TypeError(f"{name} must be a dict from site names to values for a model.")
        # A whole draw may come with its deterministic sites, which then say nothing new.
        is_whole = set(self.sites.latent) <= set(values)
        for key, value in values.items():
            if is_whole and key in self.sites.deterministic:
                continue
            if key not in self.sites.latent:
                raise ValueError(
                    f"{name} names {key!r}, but the sites that are sampled are {self.sites.latent}."
                )
            shape = target.to_values.output[key].shape
            if getattr(value, "shape", None) != shape:
                raise ValueError(f"{name}[{key!r}] must be an array of shape {shape}.")


def from_numpyro(model: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Target:
    """The posterior of `model(*args, **kwargs)`, with its constraints and deterministic sites.

    The model is traced now, so the target keeps the data and globals of this moment. The data
    may be JAX or NumPy arrays, pandas objects, or dicts of them. Discrete latent sites are summed
    out, which needs `funsor`; deterministic sites that depend on them are left out of the draws.

    Raises:
        ValueError: among others, for observations that would count more than once, and for a
            plate that takes a subsample.
    """
    if not callable(model):
        raise TypeError(f"model must be a NumPyro model function; got {type(model).__name__}.")
    call = Call.of(model, args, kwargs)
    try:
        return _in_a_form_that_traces(call)
    except NeedsFloat64 as error:
        if not can_turn_to_float64():
            raise
        reason = error.cause
    with widening(reason):
        return kept_wide(_in_a_form_that_traces(call)).replace(float64_reason=reason)


def model_target(call: Call, has_circles: bool = True) -> Target:
    """Without `has_circles`, an angle is sampled as a number between two bounds."""
    sites, centre = find_sites(call, has_circles)
    runs = ModelRuns(call, sites, {})
    if sites.discrete:
        runs.require_summable()

    def log_likelihood(values: dict[str, Array]) -> dict[str, Array]:
        trace: dict[str, Site] = runs.given(values)
        return {name: log_prob(trace[name]) for name in sites.observed}

    target = _traced(call, sites, centre, {})
    require_same_in_float64(target.log_density)
    latent = {name: target.to_values.output[name] for name in sites.latent}
    pointwise = None if sites.discrete else trace_function("the model", log_likelihood, latent)
    scales = trace_function("the model", runs.scales, centre) if sites.scaled else None
    moves = reads_arguments(scales) if scales else {}
    stand_ins = {n: StandIn.neutral(centre[n], heavy) for n, heavy in sites.scaled if moves.get(n)}
    rescaled = _traced(call, sites, centre, jax.device_put(stand_ins)) if stand_ins else None
    return target.replace(source=Model(pointwise, call, sites), rescaled=rescaled)


def _traced(
    call: Call, sites: Sites, centre: dict[str, Array], stand_ins: dict[str, StandIn]
) -> Target:
    """With no source. The stand-ins are data, so that they can be changed."""

    def held_back(runs: ModelRuns, position: dict[str, Array]) -> tuple[Array, dict[str, Array]]:
        return runs.log_density(position, FEWER_DIGITS), runs.values(position, FEWER_DIGITS)

    def of_both(method: Callable[..., Any]) -> Callable[[PyTree], Any]:
        return lambda both: method(ModelRuns(call, sites, both[0]), both[1])

    def traced(method: Callable[..., Any]) -> TracedFunction:
        return trace_function("the model", of_both(method), (stand_ins, centre)).with_first(
            stand_ins
        )

    to_values, log_density = traced(ModelRuns.values), traced(ModelRuns.log_density)
    precise = trace_precisely(of_both(ModelRuns.log_density), (stand_ins, centre))
    has_log_space = "log space" in dict(sites.treatments).values()
    return Target(
        log_density=log_density,
        to_values=to_values,
        centre=centre,
        source=None,
        precise=precise and precise.with_first(as_float64(stand_ins)),
        held_back=traced(held_back) if has_log_space else None,
        rescaling=Rescaling(stand_ins, traced(ModelRuns.frames), log_density)
        if stand_ins
        else None,
        treatments=tuple(
            (name, "rescaled" if name in stand_ins and kind == "real" else kind)
            for name, kind in sites.treatments
        ),
    )


def rescaling_only(target: Target, is_chosen: Callable[[str], bool]) -> Target:
    """A rescaled model with its other sites as they are written, unless none is chosen."""
    chosen = {name: own for name, own in target.stand_ins.items() if is_chosen(name)}
    if len(chosen) in (0, len(target.stand_ins)):
        return target
    model = target.source
    return _traced(model.call, model.sites, target.centre, chosen).replace(source=model)


def in_float64(target: Target) -> Target:
    """Inside `widening`, a model's target again, from its original data."""
    if target.float64_reason is not None:
        return jax.device_put(target)
    if target.log_density.output.dtype == np.float64:
        return target
    wide = model_target(target.source.call)
    if target.precise is None or not _holds_same_numbers(wide.log_density, target.precise):
        raise ValueError("The model's globals have changed since from_numpyro traced it.")
    return wide


def _holds_same_numbers(first: TracedFunction, second: TracedFunction) -> bool:
    is_same = functools.partial(np.array_equal, equal_nan=True)
    return (
        is_same(literals_of(first.program.jaxpr), literals_of(second.program.jaxpr))
        and len(first.captured) == len(second.captured)
        and all(map(is_same, first.captured, second.captured))
    )


def _in_a_form_that_traces(call: Call) -> Target:
    if call.has_pandas:
        # pandas has many ways to refuse a traced value. Any other error comes up again below.
        for simpler in (call, call.replace(form="pandas")):
            with contextlib.suppress(Exception):
                return model_target(simpler)
        call = call.replace(form="indices")
    try:
        return model_target(call)
    except UntraceableError:
        for form in (call.form, "jax"):
            with contextlib.suppress(UntraceableError):
                return model_target(call.replace(form=form, observes_jax_arrays=True))
        raise
