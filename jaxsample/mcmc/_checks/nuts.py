"""NumPyro's NUTS on the user's original model, sharing nothing with the chains that it checks."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from jaxsample import random
from jaxsample._core.distributions import as_distribution, is_distribution
from jaxsample._core.tracing.jaxprs import TRACING
from jaxsample._core.xla.jitted import broadcasting
from jaxsample.mcmc._flat import require_real
from jaxsample.targets import Target
from jaxsample.targets._shared import Density, family_of

_START_RADIUS = 2.0


def run_nuts(
    key: Array,
    target: Any,
    source: Any,
    num_chains: int,
    num_warmup: int,
    num_draws: int,
    non_centred: tuple[str, ...],
    **settings: Any,
) -> tuple[PyTree, Array]:
    """Draws, chain x draw x ..., and which of them diverged. `settings` go to `NUTS`.

    NumPyro's own handler makes the named sites `non_centred`, where it can.
    """
    from numpyro import handlers
    from numpyro.infer import MCMC, NUTS
    from numpyro.infer.reparam import LocScaleReparam

    def reparam_of(site: dict[str, Any]) -> Any:
        # The sites of a scan arrive with their values.
        suits = site["name"] in non_centred and site["value"] is None
        if not suits or dict(target.treatments)[site["name"]] != "real":
            return None
        family = family_of(site["fn"])
        has_scale = hasattr(family, "scale")
        return LocScaleReparam(0, ("df",) * hasattr(family, "df")) if has_scale else None

    if isinstance(target, Target):
        model = handlers.reparam(target.source.call, reparam_of)
    else:
        model = _as_model(target, source)
        settings["init_strategy"] = functools.partial(
            _near_init, inits=jax.tree.leaves(source.init)
        )

    @broadcasting
    def one_chain(key: Array) -> tuple[dict[str, Array], Array]:
        kernel = NUTS(model, **settings)
        mcmc = MCMC(kernel, num_warmup=num_warmup, num_samples=num_draws, progress_bar=False)
        with TRACING:
            mcmc.run(key)
        return mcmc.get_samples(), mcmc.get_extra_fields()["diverging"]

    # One program for all chains; called chain by chain, NumPyro compiles for each.
    draws, diverged = jax.jit(lambda key: jax.lax.map(one_chain, random.split(key, num_chains)))(
        key
    )
    if isinstance(target, Target):
        return {name: draws[name] for name in target.source.sites.latent}, diverged
    leaves = [draws[str(i)] for i in range(len(draws))]
    return jax.tree.unflatten(jax.tree.structure(source.init), leaves), diverged


def _as_model(target: Any, source: Density) -> Callable[[], None]:
    """A model with a flat site for each leaf, so that NumPyro applies its own Jacobians."""
    import numpyro
    from numpyro.distributions import ImproperUniform, constraints

    require_real("NUTS", source.init)
    log_density = as_distribution("target", target).log_prob if is_distribution(target) else target
    leaves, structure = jax.tree.flatten(source.init)

    def model() -> None:
        values = [
            numpyro.sample(str(i), ImproperUniform(constraint or constraints.real, (), leaf.shape))
            for i, (leaf, constraint) in enumerate(zip(leaves, source.constraints, strict=True))
        ]
        # The user's function may run a model of its own, whose sites are not ours.
        with numpyro.handlers.block():
            value = log_density(source.in_own_order(jax.tree.unflatten(structure, values)))
        numpyro.factor("target", value)

    return model


def _near_init(site: dict[str, Any], inits: list[Array]) -> Array | None:
    """NumPyro's usual uniform start, around the user's `init` rather than zero."""
    from numpyro.distributions.transforms import biject_to

    if site["type"] != "sample" or site["is_observed"]:
        return None
    transform = biject_to(site["fn"].support)
    centre = transform.inv(inits[int(site["name"])])
    offset = jax.random.uniform(site["kwargs"]["rng_key"], jnp.shape(centre), minval=-1, maxval=1)
    return transform(centre + _START_RADIUS * offset)
