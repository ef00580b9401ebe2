"""What the sites of a NumPyro model are, and whether chains can sample them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxsample._core.distributions import example_key
from jaxsample._core.functions import trace_function


class Sites(NamedTuple):
    """Site names by kind. `latent` holds the continuous ones, and `discrete` those summed out."""

    latent: tuple[str, ...]
    discrete: tuple[str, ...]
    deterministic: tuple[str, ...]
    observed: tuple[str, ...]
    plate_depth: int


def find_sites(
    model: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Sites, dict[str, Array]]:
    """The model's sites, and the origin of its unconstrained space."""
    from numpyro import handlers
    from numpyro.distributions import Unit
    from numpyro.distributions.transforms import biject_to
    from numpyro.infer import init_to_feasible

    found: dict[str, list[str]] = {"discrete": [], "deterministic": [], "observed": []}
    centre, depths = {}, [0]

    def inspect(key: Array) -> dict[str, Array]:
        seeded = handlers.substitute(handlers.seed(model, key), substitute_fn=init_to_feasible)
        trace = handlers.trace(seeded).get_trace(*args, **kwargs)
        for name, site in trace.items():
            _refuse_unsupported(name, site)
            if site["type"] == "deterministic":
                found["deterministic"].append(name)
            if site["type"] != "sample":
                continue
            depths.extend(-frame.dim for frame in site["cond_indep_stack"] if frame.dim)
            if site["is_observed"]:
                # A factor is an observed site with no data.
                if not isinstance(site["fn"], Unit):
                    found["observed"].append(name)
            elif site["fn"].support.is_discrete:
                found["discrete"].append(name)
            else:
                shape = biject_to(site["fn"].support).inverse_shape(jnp.shape(site["value"]))
                centre[name] = np.zeros(shape, jnp.result_type(float))
        return {name: trace[name]["value"] for name in found["discrete"]}

    discrete_values = trace_function("the model", inspect, example_key()).output
    if not centre:
        raise ValueError("The model has no continuous latent site, so there is nothing to sample.")
    if discrete_values:
        found["deterministic"] = _independent_of(
            discrete_values, found["deterministic"], model, args, kwargs
        )
    kinds = {kind: tuple(names) for kind, names in found.items()}
    return Sites(latent=tuple(centre), plate_depth=max(depths), **kinds), jax.device_put(centre)


def _refuse_unsupported(name: str, site: dict[str, Any]) -> None:
    from numpyro.distributions import Delta

    if site["type"] == "plate" and site["args"][1] not in (None, site["args"][0]):
        raise ValueError(
            f"Plate {name!r} takes a subsample, but chains need the density of all the data. "
            "Remove subsample_size."
        )
    if site["type"] != "sample" or site["is_observed"]:
        return
    if isinstance(site["fn"], Delta):
        raise ValueError(f"Site {name!r} is a Delta. Use numpyro.deterministic for it.")
    if site["fn"].support.is_discrete and not site["fn"].has_enumerate_support:
        raise ValueError(
            f"Site {name!r} is discrete, and its values cannot be listed to sum them out. If it "
            "is data, pass it as obs=; else sample a log density with js.mcmc.Gibbs."
        )


def _independent_of(
    discrete_values: dict[str, Any],
    names: list[str],
    model: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> list[str]:
    """The deterministic sites that keep a meaning once the discrete sites are summed out."""
    from numpyro import handlers
    from numpyro.infer import init_to_feasible
    from numpyro.ops.provenance import eval_provenance

    def compute(**values: Array) -> dict[str, Array]:
        seeded = handlers.substitute(handlers.seed(model, 0), substitute_fn=init_to_feasible)
        trace = handlers.trace(handlers.substitute(seeded, values)).get_trace(*args, **kwargs)
        return {name: trace[name]["value"] for name in names}

    parents = eval_provenance(compute, **discrete_values)
    return [name for name in names if not parents[name]]
