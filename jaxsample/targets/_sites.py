"""What the sites of a NumPyro model are, and whether chains can sample them."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxsample._core.arguments import is_concrete
from jaxsample._core.distributions import example_key
from jaxsample._core.tracing.dependence import reads_arguments
from jaxsample._core.tracing.functions import trace_function
from jaxsample.targets._call import Call, Site
from jaxsample.targets._log_space import is_in_log_space
from jaxsample.targets._rescaling import family_of, has_heavy_tails, scale_of
from jaxsample.targets._supports import cut_open, kind_of, origin
from jaxsample.targets._target import Treatment


class Sites(NamedTuple):
    """Site names by kind. `latent` holds the continuous ones, and `discrete` those summed out.

    Attributes:
        backward: the sites whose first step gives their last row. Before NumPyro 0.23, those of
            a scan in reverse do.
        treatments: for `Target`.
        scaled: the location-scale sites whose scale may depend on another site, each with whether
            its tails are heavy.
    """

    latent: tuple[str, ...]
    discrete: tuple[str, ...]
    deterministic: tuple[str, ...]
    observed: tuple[str, ...]
    backward: tuple[str, ...]
    treatments: tuple[tuple[str, Treatment], ...]
    plate_depth: int
    scaled: tuple[tuple[str, bool], ...]


def find_sites(call: Call, has_circles: bool) -> tuple[Sites, dict[str, Array]]:
    """The model's sites, and the origin of its unconstrained space."""
    from numpyro import __version__, handlers
    from numpyro.distributions import Unit, constraints
    from numpyro.infer import init_to_feasible
    from numpyro.primitives import Messenger

    found: dict[str, list[str]] = {
        kind: [] for kind in ("discrete", "deterministic", "observed", "backward")
    }
    centre, depths, scaled = {}, [0], {}
    treatments: dict[str, Treatment] = {}
    stacks_by_row = tuple(map(int, __version__.split(".")[:2])) < (0, 23)

    class Inspector(Messenger):
        """It enters each scan, as handlers outside see no plates, and only stacked steps."""

        is_backward = False

        def process_message(self, site: Site) -> None:
            if site["type"] == "control_flow" and site["fn"].__name__ == "scan_wrapper":
                step, *rest = site["args"]
                inner = Inspector(step)
                inner.is_backward, site["args"] = rest[-1] and stacks_by_row, (inner, *rest)
            elif site["type"] == "plate":
                _refuse_subsample(site)
            elif site["type"] == "sample" and not site.get("_control_flow_done"):
                (_refuse_broadcast if site["is_observed"] else _refuse_unsupported)(site)
                found["backward"] += [site["name"]] * self.is_backward

    def inspect(key: Array) -> dict[str, Array]:
        seeded = handlers.substitute(
            handlers.seed(Inspector(call), key), substitute_fn=init_to_feasible
        )
        trace = handlers.trace(seeded).get_trace()
        for name, site in trace.items():
            if site["type"] == "deterministic":
                found["deterministic"].append(name)
            if site["type"] != "sample":
                continue
            depths.extend(-frame.dim for frame in site["cond_indep_stack"] if frame.dim)
            support = site["fn"].support
            if site["is_observed"]:
                # A factor is an observed site with no data.
                if not isinstance(site["fn"], Unit):
                    found["observed"].append(name)
            elif support.is_discrete:
                found["discrete"].append(name)
            else:
                angle = name.removesuffix("_unwrapped")
                # This is how `CircularReparam` writes an angle.
                if has_circles and angle != name and f"{angle}_factor" in trace:
                    support, treatments[angle] = constraints.circular, "circle"
                treatments[name] = "log space" if is_in_log_space(site["fn"]) else kind_of(support)
                if treatments[name] == "circle" and not has_circles:
                    treatments[name] = "bounded"
                own = support_for(site, treatments[name])
                centre[name] = origin(own, jnp.shape(site["value"]))
                family = family_of(site["fn"])
                is_plain = (
                    treatments[name] != "circle" and site["scale"] is None and centre[name].size
                )
                if is_plain and family is not None and not is_concrete(scale_of(family)):
                    scaled[name] = has_heavy_tails(family)
        return {name: trace[name]["value"] for name in found["discrete"]}

    discrete_values = trace_function("the model", inspect, example_key()).output
    if not centre:
        raise ValueError("The model has no continuous latent site, so there is nothing to sample.")
    if discrete_values:
        found["deterministic"] = _independent_of(discrete_values, found["deterministic"], call)
    kinds = {kind: tuple(names) for kind, names in found.items()}
    sites = Sites(
        tuple(centre),
        treatments=tuple(treatments.items()),
        plate_depth=max(depths),
        scaled=() if discrete_values else tuple(scaled.items()),
        **kinds,
    )
    return sites, jax.device_put(centre)


def support_for(site: Site, treatment: Treatment) -> Any:
    """The support that the site is sampled on."""
    from numpyro.distributions import constraints

    return constraints.circular if treatment == "circle" else cut_open(site["fn"].support)


def _refuse_subsample(plate: Site) -> None:
    size, subsample_size = plate["args"]
    if subsample_size not in (None, size):
        raise ValueError(
            f"Plate {plate['name']!r} takes a subsample, but chains need the density of all the "
            "data. Remove subsample_size."
        )


def _refuse_unsupported(site: Site) -> None:
    from numpyro.distributions import Delta

    name = site["name"]
    if isinstance(site["fn"], Delta):
        raise ValueError(f"Site {name!r} is a Delta. Use numpyro.deterministic for it.")
    if site["fn"].support.is_discrete and not site["fn"].has_enumerate_support:
        raise ValueError(
            f"Site {name!r} is discrete, and its values cannot be listed to sum them out. If it "
            "is data, pass it as obs=; else sample a log density with js.mcmc.Gibbs."
        )


def _refuse_broadcast(site: Site) -> None:
    """One number for all is a common way to write a soft constraint, so it may be repeated."""
    given, expected = np.shape(site["value"]), site["fn"].shape()
    if not given or 0 in given:
        return
    shapes = f"Site {site['name']!r} has observations of shape {given}, and a distribution of "
    try:
        size = math.prod(np.broadcast_shapes(given, expected))
    except ValueError:
        raise ValueError(f"{shapes}shape {expected}, which do not match.") from None
    if (copies := size // math.prod(given)) > 1:
        raise ValueError(
            f"{shapes}shape {expected}, so each would count {copies} times. Reshape one of them, "
            "or if that is meant, pass the observations through jnp.broadcast_to."
        )


def _independent_of(discrete_values: dict[str, Any], names: list[str], call: Call) -> list[str]:
    """The deterministic sites that keep a meaning once the discrete sites are summed out."""
    from numpyro import handlers
    from numpyro.infer import init_to_feasible

    def compute(values: dict[str, Array]) -> dict[str, Array]:
        seeded = handlers.substitute(handlers.seed(call, 0), substitute_fn=init_to_feasible)
        trace = handlers.trace(handlers.substitute(seeded, values)).get_trace()
        return {name: trace[name]["value"] for name in names}

    depends = reads_arguments(trace_function("the model", compute, discrete_values))
    return [name for name in names if not any(jax.tree.leaves(depends[name]))]
