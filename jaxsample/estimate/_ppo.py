"""PPO's clipped objective (Schulman, Wolski, Dhariwal, Radford and Klimov, 2017)."""

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike

from jaxsample._core.arguments import as_real, require
from jaxsample._core.xla.tuned_jit import tuned_jit
from jaxsample.estimate._logs import as_logs


def ppo_objective(
    advantages: ArrayLike,
    log_prob_new: ArrayLike,
    log_prob_old: ArrayLike,
    *,
    clip: ArrayLike = 0.2,
    lengths: ArrayLike | None = None,
    mask: ArrayLike | None = None,
) -> Array:
    """The mean over steps of min(r A, clip(r, 1 - clip, 1 + clip) A), to be maximised.

    It is biased by design: a lower bound for training, not an estimate of the new policy's value.
    Its gradient flows through `log_prob_new` alone. A bad traced argument gives NaN.

    Args:
        lengths: with `mask`, marks padding as for `off_policy`.
    """
    clip = as_real("clip", clip)
    require(not clip.ndim and clip > 0, "clip must be one positive number.")
    logs = as_logs("advantages", advantages, log_prob_new, log_prob_old, lengths, mask)
    return _objective(logs.values, logs.log_ratios, logs.is_step, logs.is_valid & (clip > 0), clip)


@tuned_jit()
def _objective(
    advantages: Array, log_ratios: Array, is_step: Array, is_valid: Array, clip: Array
) -> Array:
    advantages = lax.stop_gradient(advantages)
    # Clipped as logs, so that a huge ratio cannot overflow into the gradient.
    highest, lowest = jnp.log1p(clip), jnp.log(jnp.maximum(1 - clip, 0))
    is_clipped = jnp.where(advantages >= 0, log_ratios > highest, log_ratios < lowest)
    ratios = jnp.exp(jnp.where(is_clipped, jnp.where(advantages >= 0, highest, lowest), log_ratios))
    return jnp.where(is_valid, (ratios * advantages).sum() / jnp.maximum(is_step.sum(), 1), np.nan)
