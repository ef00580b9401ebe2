"""Whether a standard error can be believed."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxsample._core.numerics.rounding import USE_FLOAT64, imprecise
from jaxsample._core.report.problems import Problem, blank_if, doubtful, invalid, is_invalid
from jaxsample._core.xla.fusion import top_k
from jaxsample.diagnostics._shared import FEWEST_WEIGHTS, fit_tail, tail_length
from jaxsample.estimate._result import Estimate

_LONGEST_TAIL = 1024
_HEAVY_K = 0.5
# With no finite variance, the largest term keeps a share of the sum of squares however many there
# are. Bounded terms of very unequal size fit a high k too, but their share vanishes.
_HEAVY_SHARE = 0.02
_DOMINANT_SHARE = 0.25
# Among few draws the largest has a large share by chance: up to about this over their number.
_CHANCE_SHARE = 50
_UNDERFLOW_MARGIN = 1e6


def tail_shape(largest: Float[Array, "term lane"], num_samples: int) -> Float[Array, " term"]:
    """Pareto k, from the largest size in each lane. The top of those is the top of all draws."""
    if largest.shape[1] < FEWEST_WEIGHTS:
        return jnp.full(len(largest), np.nan, largest.dtype)
    length = min(tail_length(num_samples), largest.shape[1] // 5, _LONGEST_TAIL)
    return jax.vmap(fit_tail)(top_k(lax.stop_gradient(largest), length + 1)[0])[0]


def tail_problems(
    k: Float[Array, " term"],
    share: Float[Array, " term"],
    num_samples: Any,
    name_of: Callable[[Array], Any],
    advice: str,
) -> tuple[Problem, ...]:
    """`share` is that of each term's variance which comes from its most extreme draw."""
    is_heavy = (k > _HEAVY_K) & is_large_share(share, num_samples)
    is_dominated = is_beyond_chance(share, num_samples) & ~is_heavy.any()
    heavy = jnp.argmax(is_heavy)
    return (
        doubtful(
            is_heavy.any(),
            "The tail of {name} is heavy (Pareto k = {k:.2f}, above 0.5). Its variance may be "
            f"infinite, and the error far larger than stderr. {advice}",
            name=name_of(heavy),
            k=k[heavy],
        ),
        few_draws(jnp.where(is_dominated, share, 0), name_of, advice),
    )


def is_large_share(share: Array, num_samples: Any) -> Array:
    chance = _CHANCE_SHARE / num_samples
    return share > jnp.maximum(_HEAVY_SHARE, jnp.minimum(chance, _DOMINANT_SHARE))


def is_beyond_chance(share: Array, num_samples: Any) -> Array:
    return share > jnp.maximum(_DOMINANT_SHARE, _CHANCE_SHARE / num_samples)


def few_draws(
    share: Float[Array, " term"], name_of: Callable[[Array], Any], advice: str
) -> Problem:
    """`share` is 0 for the terms that are in order."""
    return doubtful(
        (share > 0).any(),
        "One draw gives {share:.0%} of the variance of {name}, so stderr rests on too few. Use "
        f"more samples. {advice}",
        name=name_of(jnp.argmax(share)),
        share=share.max(),
    )


def value_problems(
    value: Float[Array, " output"],
    stderr: Float[Array, " output"],
    largest: Float[Array, " output"],
    name_of: Callable[[Array], Any],
) -> tuple[Problem, ...]:
    """`largest` is the largest size of a term."""
    is_broken = ~(jnp.isfinite(value) & jnp.isfinite(stderr))
    is_tiny = (largest > 0) & (largest < _UNDERFLOW_MARGIN * np.finfo(largest.dtype).tiny)
    return (
        invalid(
            is_broken.any(),
            "{name} was NaN or infinite at some draw, or its sum overflowed. Check it at the edges "
            "of its domain, onto which draws may be rounded, or rescale it.",
            name=name_of(jnp.argmax(is_broken)),
        ).replace(rounding="{name} was NaN or infinite at some draw, or its sum overflowed."),
        imprecise(
            is_tiny.any(),
            "The terms of {name} are so small that some underflow.",
            "Rescale it",
            name=name_of(jnp.argmax(is_tiny)),
        ),
    )


def never_varied(
    is_constant: Bool[Array, " output"],
    is_zero: Bool[Array, " output"],
    may_be_rounded: Any,
    name_of: Callable[[Array], Any],
) -> tuple[Problem, ...]:
    """For the outputs that `may_be_rounded`, float64 may show what float32 hid."""

    def problems(is_hit: Array) -> tuple[Problem, Problem]:
        return (
            doubtful(
                (is_hit & is_zero).any(),
                "{name} was zero at every draw, so its stderr of 0 means nothing. For a rare "
                "event, use importance with a proposal that reaches it.",
                name=name_of(jnp.argmax(is_hit & is_zero)),
            ),
            doubtful(
                (is_hit & ~is_zero).any(),
                "{name} was the same at every draw, so its stderr means nothing. If the other "
                "outcome is rare, estimate that with importance.",
                name=name_of(jnp.argmax(is_hit & ~is_zero)),
            ),
        )

    cure = (
        "" if jax.enable_x64.value else f" If rounding hides its changes, rescale it, {USE_FLOAT64}"
    )
    return *problems(is_constant & ~may_be_rounded), *(
        each.replace(message=each.message + cure, rounding="{name} never varied in float32.")
        for each in problems(is_constant & may_be_rounded)
    )


def blanked_if_invalid[E: Estimate](estimate: E) -> E:
    value, stderr = blank_if(is_invalid(estimate.checks), (estimate.value, estimate.stderr))
    return estimate.replace(value=value, stderr=stderr)
