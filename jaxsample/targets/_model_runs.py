"""Running a NumPyro model at a position or at given values, with sites inside `scan` too."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxsample._core.extras import import_extra
from jaxsample._core.tracing.jaxprs import TRACING
from jaxsample.targets import _log_space as log_space
from jaxsample.targets._call import Call, Site
from jaxsample.targets._rescaling import (
    Frame,
    StandIn,
    by_element,
    family_of,
    scale_of,
    standard_log_density,
)
from jaxsample.targets._sites import Sites, support_for
from jaxsample.targets._supports import constrain, origin, unconstrain

Values = dict[str, Array]
# From a latent site and its unconstrained value for this step, to its value.
Placer = Callable[[Site, Array], Array]


class ModelRuns:
    """The steps of a scan are in the order in which they run in a position, not in its values.

    The sites that have `stand_ins` are rescaled. Only `log_density`, `values` and `frames` allow
    for that.
    """

    def __init__(self, call: Call, sites: Sites, stand_ins: dict[str, StandIn]) -> None:
        self._call, self._sites, self._treatments = call, sites, dict(sites.treatments)
        self._stand_ins = stand_ins

    def log_density(self, position: Values, digits: float = log_space.ALL_DIGITS) -> Array:
        import numpyro

        def place(site: Site, free: Array) -> Array:
            is_rescaled = site["name"] in self._stand_ins
            if self._treatments[site["name"]] == "real" and not is_rescaled:
                return free
            if is_rescaled or self._is_in_log_space(site):
                own = self._rescaled_log_density if is_rescaled else _free_log_density
                term = own(site, free)
                value = self._value(site, free, digits)
                site["fn"] = site["fn"].mask(False)
            else:
                value, term = constrain(self._support(site), free)
                term = log_space.sum_last(term, site["fn"].event_dim - value.ndim + jnp.ndim(term))
            numpyro.factor(_own_name(site["name"]), term)
            return value

        model, log_joint = self._call, numpyro.infer.util.log_density
        if self._sites.discrete:
            from numpyro.contrib import funsor

            model, log_joint = self._summing_out(), funsor.log_density
        with TRACING:
            return log_joint(self._placed(model, position, place), (), {}, {})[0]

    def values(self, position: Values, digits: float = log_space.ALL_DIGITS) -> Values:
        trace = self._trace_at(position, lambda site, free: self._value(site, free, digits))
        names = (*self._sites.latent, *self._sites.deterministic)
        return {name: trace[name]["value"] for name in names}

    def log_jacobian(self, position: Values) -> Array:
        return self._total(position, lambda site, free: constrain(self._support(site), free)[1])

    def log_prior(self, position: Values) -> Array:
        def term(site: Site, free: Array) -> Array:
            if self._is_in_log_space(site):
                return _free_log_density(site, free)
            value, log_det = constrain(self._support(site), free)
            return _unmasked(site["fn"]).log_prob(value).sum() + jnp.sum(log_det)

        return self._total(position, term)

    def unconstrain(self, values: Values, others: Values) -> Values:
        """The position for some of the values, and as in `others` for the rest."""
        import numpyro

        given = self._by_step({name: values[name] for name in others if name in values})

        def place(site: Site, free: Array) -> Array:
            if site["name"] not in given:
                return self._value(site, free)
            value = _this_step(site, given[site["name"]], _shape_of(site)).astype(free.dtype)
            free = unconstrain(self._support(site), value)
            numpyro.deterministic(_own_name(site["name"]), free)
            return value

        trace = self._trace_at(others, place)
        found = self._by_step({name: _recorded(trace, name) for name in given})
        return others | {name: free.reshape(others[name].shape) for name, free in found.items()}

    def frames(self, position: Values) -> dict[str, Frame]:
        """Of the rescaled sites, shaped like their positions."""
        import numpyro

        names = list(self._stand_ins)

        def place(site: Site, free: Array) -> Array:
            if site["name"] in names:
                numpyro.deterministic(
                    _own_name(site["name"]), jnp.stack(self._frame(site, free), -1)
                )
            return self._value(site, free)

        trace = self._trace_at(position, place)
        found = self._by_step({name: _recorded(trace, name) for name in names})
        return {
            name: Frame(*jnp.unstack(parts.reshape(*position[name].shape, 3), axis=-1))
            for name, parts in found.items()
        }

    def scales(self, position: Values) -> Values:
        """Of the sites that are `scaled`, unless the model blocks what rescaling would add."""
        import numpyro

        names = dict(self._sites.scaled)

        def place(site: Site, free: Array) -> Array:
            if site["name"] in names:
                numpyro.deterministic(_own_name(site["name"]), free)
                numpyro.factor(_own_name(f"the density of {site['name']}"), 0.0)
            return self._value(site, free)

        trace = self._trace_at(position, place)
        return {
            name: scale_of(family_of(trace[name]["fn"]))
            for name in names
            if all(_recorded(trace, own) is not None for own in (name, f"the density of {name}"))
        }

    def given(self, values: Values) -> dict[str, Site]:
        """The model's trace with these values of its latent sites."""
        from numpyro import handlers

        latent = self._by_step({name: values[name] for name in self._sites.latent})
        return _trace(handlers.seed(handlers.substitute(self._call, latent), 0))

    def draw(self, key: Array) -> Values:
        """From the prior."""
        from numpyro import handlers

        trace = _trace(handlers.seed(self._call, key))
        return {name: trace[name]["value"] for name in self._sites.latent}

    def require_summable(self) -> None:
        """NumPyro refuses batch axes outside plates; summing over them would be silently wrong."""
        names = ", ".join(map(repr, self._sites.discrete))
        import_extra("funsor", f"Summing out the discrete latent site {names}")
        from numpyro.contrib.funsor import config_enumerate
        from numpyro.infer.util import initialize_model

        model = config_enumerate(self._call)
        with TRACING:
            jax.eval_shape(lambda key: initialize_model(key, model).param_info, jax.random.key(0))

    def _summing_out(self) -> Any:
        from numpyro.contrib.funsor import config_enumerate, enum

        return enum(config_enumerate(self._call), -self._sites.plate_depth - 1)

    def _support(self, site: Site) -> Any:
        return support_for(site, self._treatments[site["name"]])

    def _is_in_log_space(self, site: Site) -> bool:
        return self._treatments[site["name"]] == "log space"

    def _value(self, site: Site, free: Array, digits: float = log_space.ALL_DIGITS) -> Array:
        if site["name"] in self._stand_ins:
            free = self._frame(site, free).value + self._stand_in(site).nudge
        if self._is_in_log_space(site):
            return log_space.clipped(site["fn"], free, digits)
        return constrain(self._support(site), free)[0]

    def _stand_in(self, site: Site) -> StandIn:
        own = self._stand_ins[site["name"]]
        return jax.tree.map(lambda rows: _this_step(site, rows, _shape_of(site)), own)

    def _frame(self, site: Site, free: Array) -> Frame:
        family = by_element(family_of(site["fn"]), self._stand_in(site), free)
        standard, _ = self._stand_in(site).standardized(free, family.loc, family.scale)
        parts = jnp.broadcast_arrays(family.loc, family.scale, standard)
        return Frame(*(part.astype(free.dtype) for part in parts))

    def _rescaled_log_density(self, site: Site, free: Array) -> Array:
        family = by_element(family_of(site["fn"]), self._stand_in(site), free)
        standard, log_det = self._stand_in(site).standardized(free, family.loc, family.scale)
        terms = standard_log_density(family, standard) + log_det
        return log_space.sum_last(terms, site["fn"].event_dim)

    def _by_step(self, values: Values) -> Values:
        return {name: x[::-1] if name in self._sites.backward else x for name, x in values.items()}

    def _total(self, position: Values, term: Callable[[Site, Array], Array]) -> Array:
        """The sum of a term for each latent site. As sites of their own, they leave a scan."""
        import numpyro

        def place(site: Site, free: Array) -> Array:
            numpyro.deterministic(_own_name(site["name"]), jnp.sum(term(site, free)))
            return self._value(site, free)

        trace = self._trace_at(position, place)
        terms = (_recorded(trace, name).sum() for name in self._sites.latent)
        return sum(terms, jnp.zeros(()))

    def _trace_at(self, position: Values, place: Placer) -> dict[str, Site]:
        return _trace(self._placed(self._call, position, place))

    def _placed(self, model: Any, position: Values, place: Placer) -> Any:
        from numpyro import handlers

        def choose(site: Site) -> Array | None:
            if site["type"] != "sample" or site["name"] not in position:
                return None
            shape = origin(self._support(site), _shape_of(site)).shape
            return place(site, _this_step(site, position[site["name"]], shape))

        return handlers.seed(handlers.substitute(model, substitute_fn=choose), 0)


def _free_log_density(site: Site, free: Array) -> Array:
    return log_space.free_log_density(site["fn"], free)


def log_prob(site: Site) -> Array:
    return site["fn"].log_prob(site["value"])


def _trace(model: Any) -> dict[str, Site]:
    from numpyro import handlers

    with TRACING:
        return handlers.trace(model).get_trace()


def _own_name(name: str) -> str:
    """For what the library adds to a model's trace beside the site of that name."""
    return f"<beside {name}>"


def _recorded(trace: dict[str, Site], name: str) -> Any:
    """The value under its `_own_name`, which a scope may have prefixed; None if it is blocked."""
    return next(
        (site["value"] for key, site in trace.items() if key.endswith(_own_name(name))), None
    )


def _shape_of(site: Site) -> tuple[int, ...]:
    return site["fn"].shape(site["kwargs"]["sample_shape"])


def _this_step(site: Site, rows: Array, shape: tuple[int, ...]) -> Array:
    """Inside a scan, the row for the step that is running. `shape` is that of one step."""
    step = site["infer"].get("_scan_current_index")
    return rows if step is None or jnp.ndim(rows) <= len(shape) else jnp.asarray(rows)[step]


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
