"""Targets from NumPyro models.

The model is only ever traced, never run eagerly, which would compile each operation on its own.
"""

from collections.abc import Callable, Hashable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from jaxsample._core.extras import import_extra
from jaxsample._core.fingerprint import Opaque, as_hashable
from jaxsample._core.functions import TracedFunction, trace_function
from jaxsample._core.struct import static
from jaxsample.targets._sites import Sites, find_sites
from jaxsample.targets._target import Source, Target

Call = tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]
Site = dict[str, Any]


class Model(Source):
    """A model with its arguments. The arrays among them are leaves; the rest is held as it is."""

    BOUNDS_MAY_MOVE: ClassVar = True
    pointwise: TracedFunction | None
    arrays: list[Any]
    others: tuple[Hashable, ...] = static()
    structure: Any = static()
    sites: Sites = static()

    @property
    def call(self) -> Call:
        """The model, its positional arguments and its keywords."""
        others = (other.value if isinstance(other, Opaque) else other for other in self.others)
        pairs = zip(self.arrays, others, strict=True)
        return self.structure.unflatten(other if array is None else array for array, other in pairs)

    def unconstrain(self, target: Target, values: PyTree, name: str) -> PyTree:
        from numpyro.distributions.transforms import biject_to

        self._check_values(target, values, name)
        position = dict(target.centre)

        def choose(site: Site) -> Array | None:
            if site["type"] != "sample" or site["name"] not in position:
                return None
            key = site["name"]
            if key in values:
                return values[key].astype(position[key].dtype)
            return biject_to(site["fn"].support)(position[key])

        for key, site in _run(self.call, choose).items():
            if key in values and key in position:
                support = site["fn"].support
                free = biject_to(support).inv(site["value"])
                position[key] = jnp.where(jnp.all(support(site["value"])), free, jnp.nan)
        return position

    def latent(self, values: PyTree) -> PyTree:
        return {name: values[name] for name in self.sites.latent}

    def log_jacobian(self, position: PyTree) -> Array | float:
        from numpyro.distributions.transforms import biject_to

        terms = []

        def choose(site: Site) -> Array | None:
            if site["type"] != "sample" or site["name"] not in position:
                return None
            transform, free = biject_to(site["fn"].support), position[site["name"]]
            value = transform(free)
            terms.append(jnp.sum(transform.log_abs_det_jacobian(free, value)))
            return value

        _run(self.call, choose)
        return sum(terms)

    def prior(self, name: str) -> Any:
        from numpyro import handlers

        model, args, kwargs = self.call
        advice = "Give ParallelTempering a reference, or temper a prior and a log_likelihood."
        if self.sites.discrete:
            raise ValueError(f"The prior is not known, as discrete sites are summed out. {advice}")

        def sample(key: Array) -> PyTree:
            try:
                trace = handlers.trace(handlers.seed(model, key)).get_trace(*args, **kwargs)
            except NotImplementedError:
                raise ValueError(f"The model's prior is improper. {advice}") from None
            return {name: trace[name]["value"] for name in self.sites.latent}

        def log_prob(values: PyTree) -> Array:
            trace = _run(self.call, _choosing(values))
            sites = (trace[name] for name in self.sites.latent)
            terms = (_unmasked(site["fn"]).log_prob(site["value"]).sum() for site in sites)
            return sum(terms, jnp.zeros(()))

        return sample, log_prob

    def blame(self, target: Target) -> str:
        def finite_sites(position: dict[str, Array]) -> dict[str, Array]:
            trace = _run(self.call, _choosing(target.to_values(position)))
            samples = {name: site for name, site in trace.items() if site["type"] == "sample"}
            return {name: jnp.isfinite(_log_prob(site)).all() for name, site in samples.items()}

        # Traced, as NumPyro would raise at the first bad parameter without naming its site.
        finite = jax.jit(finite_sites)(target.centre)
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

    The model is traced now, so the target keeps the data and globals of this moment. Discrete
    latent sites are summed out, which needs `funsor`; deterministic sites that depend on them
    are left out of the draws.
    """
    from numpyro import handlers
    from numpyro.infer.util import constrain_fn, potential_energy

    if not callable(model):
        raise TypeError(f"model must be a NumPyro model function; got {type(model).__name__}.")
    sites, centre = find_sites(model, args, kwargs)
    joint = _summing_out(model, args, kwargs, sites) if sites.discrete else model

    def log_density(position: dict[str, Array]) -> Array:
        with handlers.seed(rng_seed=0):
            return -potential_energy(joint, args, kwargs, position, enum=bool(sites.discrete))

    def constrain(position: dict[str, Array]) -> dict[str, Array]:
        with handlers.seed(rng_seed=0):
            values = constrain_fn(model, args, kwargs, position, return_deterministic=True)
        return {name: values[name] for name in (*sites.latent, *sites.deterministic)}

    def log_likelihood(values: dict[str, Array]) -> dict[str, Array]:
        trace = _run((model, args, kwargs), _choosing(values))
        return {name: _log_prob(trace[name]) for name in sites.observed}

    to_values = trace_function("the model", constrain, centre)
    latent = {name: to_values.output[name] for name in sites.latent}
    pointwise = None if sites.discrete else trace_function("the model", log_likelihood, latent)
    leaves, structure = jax.tree.flatten((model, args, kwargs))
    arrays = [_snapshot(leaf) for leaf in leaves]
    others = tuple(
        as_hashable(leaf) if array is None else None
        for leaf, array in zip(leaves, arrays, strict=True)
    )
    return Target(
        log_density=trace_function("the model", log_density, centre),
        to_values=to_values,
        centre=centre,
        source=Model(pointwise, arrays, others, structure, sites),
    )


def _run(call: Call, choose: Callable[[Site], Array | None]) -> dict[str, Site]:
    """The model's trace, with the values that `choose` gives."""
    from numpyro import handlers

    model, args, kwargs = call
    chosen = handlers.substitute(model, substitute_fn=choose)
    return handlers.trace(handlers.seed(chosen, 0)).get_trace(*args, **kwargs)


def _choosing(values: dict[str, Array]) -> Callable[[Site], Array | None]:
    return lambda site: values.get(site["name"])


def _snapshot(leaf: Any) -> Any:
    """A numeric array that its owner can no longer change, or None for anything else."""
    if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biuf":
        return leaf.copy()
    return leaf if isinstance(leaf, jax.Array) else None


def _log_prob(site: Site) -> Array:
    return site["fn"].log_prob(site["value"])


def _unmasked(distribution: Any) -> Any:
    """The distribution that is drawn from: a mask changes only the density."""
    from numpyro.distributions import MaskedDistribution

    def is_masked(node: Any) -> bool:
        return isinstance(node, MaskedDistribution)

    return jax.tree.map(
        lambda node: _unmasked(node.base_dist) if is_masked(node) else node,
        distribution,
        is_leaf=is_masked,
    )


def _summing_out(
    model: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], sites: Sites
) -> Callable[..., Any]:
    names = ", ".join(map(repr, sites.discrete))
    import_extra("funsor", f"Summing out the discrete latent site {names}")
    from numpyro.contrib.funsor import config_enumerate, enum
    from numpyro.infer.util import initialize_model

    model = config_enumerate(model)
    # NumPyro refuses batch axes outside plates here; summing over them would be silently wrong.
    jax.eval_shape(
        lambda key: initialize_model(key, model, model_args=args, model_kwargs=kwargs).param_info,
        jax.random.key(0),
    )
    return enum(model, -sites.plate_depth - 1)
