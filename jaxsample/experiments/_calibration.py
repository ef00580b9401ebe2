"""Simulation-based calibration (Talts et al., 2018; Modrák et al., 2023).

If parameters are drawn from the prior and data from the model, then the true value is as likely to
fall at any rank among draws from the posterior.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PyTree

from jaxsample import random
from jaxsample._core.arguments import as_arrays, as_count, as_key
from jaxsample._core.distributions import example_key
from jaxsample._core.numerics.float64 import kept_wide, precision_of, widened
from jaxsample._core.parallel.mesh_calls import takes_mesh
from jaxsample._core.report.names import Label, named_leaves
from jaxsample._core.report.problems import Checked, Problem, announce, doubtful, is_invalid
from jaxsample._core.report.tables import format_elements
from jaxsample._core.struct import static
from jaxsample._core.tracing.functions import TracedFunction, trace_function
from jaxsample._core.trees import cast_like
from jaxsample._core.xla.tuned_jit import tuned_jit
from jaxsample.experiments._result import Sweep
from jaxsample.experiments._sweep import quiet_sweep
from jaxsample.mcmc import Result

_FALSE_ALARM_RATE = 1e-3
_FEWEST_DATASETS = 50
# A fit that is ok has an ESS of 400 or more, so this many of its draws are nearly independent.
_MOST_DRAWS = 99
_MOST_FAILED = 0.05
_DENSITY = "log density"
_OPTIONS = (
    "kernel",
    "num_chains",
    "num_warmup",
    "num_draws",
    "thin",
    "constraints",
    "judge",
    "batch_size",
    "mesh",
    "progress",
)
_FAULTS = ("lies too low", "lies too high", "is too narrow", "is too wide", "has the wrong shape")


class Calibration(Checked):
    """Whether the true values' ranks among the draws are uniform. It prints as a table.

    Attributes:
        ranks: by name, data set x ...: how many of `num_draws` draws lie below the true value,
            with ties broken at random; -1 for an invalid fit.
        p_values: by name, for each quantity.
        threshold: a p-value below this fails. It allows for their number.
        parameters: the true values.
        sweep: the fits.
    """

    ranks: dict[str, Array]
    p_values: dict[str, Array]
    parameters: PyTree
    sweep: Sweep
    threshold: float = static()
    num_draws: int = static()

    def _facts(self) -> str:
        table = format_elements({"p": (jax.device_get(self.p_values), ".2g")})
        return f"ranks in {len(self.sweep):,} fits; p must be over {self.threshold:.1g}\n{table}"


@takes_mesh
def calibrate(
    key: Array,
    simulate: Callable[[Array], tuple[PyTree, PyTree]],
    target_for: Callable[[PyTree], Any] | None,
    init: PyTree = None,
    *,
    num_datasets: int = 1000,
    quantities: Callable[[PyTree, PyTree], PyTree] | None = None,
    **options: Any,
) -> Calibration:
    """Fit simulated data sets, and test whether the posteriors are right about the true values.

    A right model and sampler fail about once in a thousand times. If all the parameters are given,
    the log density is ranked too, which is sensitive to them jointly.

    Args:
        simulate: `simulate(key)` gives `(parameters, dataset)`: a draw from the prior, shaped like
            a draw or with some of its names, and data drawn given that.
        target_for, init: as for `sweep`.
        quantities: `quantities(parameters, dataset)` gives more to rank. Only one that depends on
            the data, such as the true log likelihood, exposes a model that ignores them.
        options: the keywords of `sweep`, apart from `keep` and `store`.

    Warns:
        SamplingWarning: the ranks are not uniform, or too many fits are not `ok`.
    """
    if unknown := [name for name in options if name not in _OPTIONS]:
        raise TypeError(f"calibrate has no keyword {unknown[0]!r}; it passes on {_OPTIONS}.")
    count = as_count("num_datasets", num_datasets, _FEWEST_DATASETS)
    simulate_key, fit_key, tie_key = random.split(as_key(key), 3)
    simulator = trace_function("simulate", lambda key: _pair(simulate, key), example_key())
    parameters, datasets = _simulate(simulate_key, simulator, count)

    if quantities is not None:
        # Now, so that a fault in it shows before the fits.
        trace_function("quantities", quantities, *simulator.output)

    def require_match(draw: PyTree) -> None:
        _require_match(simulator.output[0], draw)

    fits = quiet_sweep(fit_key, target_for, datasets, init, check_draw=require_match, **options)
    with precision_of(fits.float64_reason):
        if quantities is not None:
            quantities = trace_function("quantities", quantities, *widened(simulator.output))
        result = kept_wide(_judge(tie_key, widened(parameters), quantities, fits))
    announce(result)
    return result


def _pair(simulate: Callable[[Array], Any], key: Array) -> tuple[PyTree, PyTree]:
    drawn = simulate(key)
    if not isinstance(drawn, tuple) or len(drawn) != 2:
        raise TypeError("simulate must return a pair, (parameters, dataset).")
    return as_arrays("simulate's result", drawn)


@tuned_jit(static_argnums=2)
def _simulate(key: Array, simulator: TracedFunction, count: int) -> tuple[PyTree, PyTree]:
    return jax.vmap(simulator)(random.split(key, count))


def _require_match(parameters: PyTree, draw: PyTree) -> None:
    given, drawn = (
        {name: leaf.shape for name, leaf in named_leaves(tree).items()}
        for tree in (parameters, draw)
    )
    if not given or not given.items() <= drawn.items():
        raise ValueError(f"simulate gives the parameters {given}, but a draw holds {drawn}.")


@tuned_jit()
def _judge(key: Array, parameters: PyTree, quantities: Any, sweep: Sweep) -> Calibration:
    fits = sweep.fits
    size = min(fits.num_chains * fits.num_draws, _MOST_DRAWS)
    compared = jax.lax.map(
        lambda row: _truth_and_draws(sweep.job_for, quantities, size, *row),
        (parameters, sweep.datasets, fits),
    )
    names = sorted(compared, key=lambda name: name == _DENSITY)
    leaves = tuple((name, compared[name].shape[2:]) for name in names)
    has_rank = ~is_invalid(sweep.checks)

    ranks, spread = {}, []
    for name, own_key in zip(names, random.split(key, len(names)), strict=True):
        truth, draws = compared[name][:, :1], compared[name][:, 1:]
        below, tied = (draws < truth).sum(1), (draws == truth).sum(1)
        # Spread over its ties and within its rank, a right rank is exactly uniform.
        place = below + (tied + 1) * random.uniform(own_key, below.shape)
        rank = jnp.minimum(place.astype(np.int32), below + tied)
        ranks[name] = jnp.where(has_rank, rank.T, -1).T
        spread.append(place.reshape(len(place), -1) / (size + 1))
    components = _components(jnp.hstack(spread), has_rank)
    half = (components**2).sum(0) / 2
    p_values = jnp.exp(-half) * (1 + half)
    threshold = _FALSE_ALARM_RATE / len(p_values)
    checks = (*_uniformity(components, p_values, threshold, leaves), *_failures(sweep, has_rank))
    parts = jnp.split(p_values, np.cumsum([part.shape[1] for part in spread])[:-1])
    by_name = {name: p.reshape(shape) for (name, shape), p in zip(leaves, parts, strict=True)}
    return Calibration(checks, ranks, by_name, parameters, sweep, threshold, size)


def _truth_and_draws(
    job_for: TracedFunction, quantities: Any, size: int, truth: PyTree, dataset: PyTree, fit: Result
) -> dict[str, Array]:
    """For each quantity, its true value and then `size` draws."""
    target, draws = job_for(dataset).target, fit.samples(size, deterministic=True)
    drawn, latent = named_leaves(draws), target.source.latent(draws)
    rows = {
        name: jnp.concatenate([value[None], drawn[name]])
        for name, value in named_leaves(truth).items()
    }
    if quantities is not None:
        parameters = jax.tree.unflatten(jax.tree.structure(truth), rows.values())
        rows |= named_leaves(
            {"quantities": jax.vmap(quantities, (0, None))(cast_like(parameters, truth), dataset)}
        )
    if not (names := named_leaves(latent).keys()) <= rows.keys():
        return rows
    values = jax.tree.unflatten(jax.tree.structure(latent), [rows[name] for name in names])
    density = jax.vmap(lambda x: target(target.source.unconstrain(target, x, "parameters")))
    return rows | {_DENSITY: density(values)}


def _components(
    uniforms: Float[Array, "dataset quantity"], counts: Bool[Array, " dataset"]
) -> Float[Array, "4 quantity"]:
    """Neyman's smooth test (1937). For uniform values these are independent standard normals.

    They measure a shift, a wrong width, skew and wrong tails.
    """
    x = 2 * uniforms - 1
    legendre = (x, (3 * x**2 - 1) / 2, (5 * x**3 - 3 * x) / 2, (35 * x**4 - 30 * x**2 + 3) / 8)
    sums = jnp.where(counts[:, None], jnp.stack(legendre), 0).sum(1)
    return sums * jnp.sqrt(np.array([[3], [5], [7], [9]]) / jnp.maximum(counts.sum(), 1))


def _uniformity(components: Array, p_values: Array, threshold: float, leaves: Any) -> list[Problem]:
    # A parameter says more about the cause than the log density, which is last.
    sizes, count = (components**2).sum(0), len(p_values) - (leaves[-1][0] == _DENSITY)
    worst = jnp.where((p_values[:count] < threshold).any(), sizes[:count].argmax(), sizes.argmax())
    order = abs(components[:, worst]).argmax()
    fault = jnp.minimum(2 * order + (components[order, worst] < 0), len(_FAULTS) - 1)
    return [
        doubtful(
            (p_values[worst] < threshold) & (fault == index),
            f"The ranks are not uniform in {{count}} of {len(p_values)} quantities. The worst is "
            f"{{name}} (p = {{p:.1g}}), whose posterior {words}. Check that the model has the "
            "prior and the likelihood that simulate draws from.",
            count=(p_values < threshold).sum(),
            name=Label(worst, leaves),
            p=p_values[worst],
        )
        for index, words in enumerate(_FAULTS)
    ]


def _failures(sweep: Sweep, has_rank: Array) -> list[Problem]:
    failed = ~sweep.ok
    return [
        doubtful(
            (failed.mean() > _MOST_FAILED) | ~has_rank.all(),
            "{failed} of the fits are not ok, and {invalid} of those are invalid and have no rank. "
            "So the ranks may say more about the sampler than the model: see .sweep.problems.",
            failed=failed.sum(),
            invalid=(~has_rank).sum(),
        )
    ]
