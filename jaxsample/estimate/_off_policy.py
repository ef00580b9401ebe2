"""The value of a new policy, from trajectories of an old one (Precup, Sutton and Singh, 2000)."""

from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float

from jaxsample._core.arguments import as_choice, as_real, require
from jaxsample._core.numerics.float64 import turns_to_float64
from jaxsample._core.numerics.moments import RunningMoments, rounding_error, standard_error
from jaxsample._core.numerics.rounding import imprecise
from jaxsample._core.report.names import Name
from jaxsample._core.report.problems import Problem, doubtful, invalid
from jaxsample._core.struct import static
from jaxsample._core.xla.tuned_jit import tuned_jit
from jaxsample.estimate._logs import Logs, as_logs
from jaxsample.estimate._result import Estimate
from jaxsample.estimate._verdict import (
    blanked_if_invalid,
    never_varied,
    tail_problems,
    tail_shape,
    value_problems,
)
from jaxsample.weights import ess, log_mean

Method = Literal["per_decision", "trajectory", "weighted", "weighted_per_decision"]
_METHODS = ("per_decision", "trajectory", "weighted", "weighted_per_decision")
_ADVICE = "The policies differ too much for these logs; try a weighted method, or clip."
_FEWEST_TRAJECTORIES = 4
# The mean weight is 1 in expectation. It is low by this many standard errors only if mass is lost.
_LOST_MASS_Z = 6
_FINE_RATIO = 1e-3


class PolicyEstimate(Estimate):
    """
    Attributes:
        ess: of the weights of whole trajectories, after any clipping.
        biased: true with clipped weights. `stderr` does not include the bias, and no number of
            trajectories removes it.
        clipped_share: of the trajectories, those that had a weight clipped.
    """

    ess: Array
    pareto_k: Array
    clipped_share: Array
    biased: bool = static()

    def _figures(self) -> list[str]:
        bias = [f"BIASED by clipping {self.clipped_share:.1%} of them"] if self.biased else []
        return [*bias, f"ESS {self.ess:,.0f}", f"Pareto k {self.pareto_k:.2f}"]


@turns_to_float64
def off_policy(
    rewards: Any,
    log_prob_new: Any,
    log_prob_old: Any,
    *,
    lengths: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    discount: ArrayLike = 1.0,
    method: Method = "per_decision",
    clip: ArrayLike | None = None,
) -> PolicyEstimate:
    """The new policy's expected discounted return, by importance weights.

    Args:
        rewards: trajectory x step, or a list of trajectories of unequal length.
        log_prob_new: the same shape: each logged action's log probability under the new policy.
        log_prob_old: the same under the policy that took the actions.
        lengths: each trajectory's number of steps; or pass a `mask` that is false in the padding.
            The padding may hold anything.
        method: "trajectory" weighs each return by the product of all its ratios, and
            "per_decision" each reward by those up to it; both are unbiased. The "weighted" forms
            divide by the mean weight, which lowers the variance for a bias of order 1/n.
        clip: a cap on the weights. It makes the estimate biased.
    """
    as_choice("method", method, _METHODS)
    discount = as_real("discount", discount)
    require(
        not discount.ndim and (discount >= 0) & (discount <= 1), "discount must be from 0 to 1."
    )
    if clip is not None:
        clip = as_real("clip", clip)
        require(
            not clip.ndim and clip >= 1, "clip is a cap on the weights, and must be at least 1."
        )
    logs = as_logs("rewards", rewards, log_prob_new, log_prob_old, lengths, mask)
    if logs.values.ndim != 2 or len(logs.values) < _FEWEST_TRAJECTORIES:
        raise ValueError(
            f"rewards must be shaped trajectory x step, with {_FEWEST_TRAJECTORIES} or more "
            f"trajectories; got {logs.values.shape}. For single decisions, pass rewards[:, None]."
        )
    return _evaluate(logs, discount, clip, method)


@tuned_jit(static_argnums=3)
def _evaluate(logs: Logs, discount: Array, clip: Array | None, method: str) -> PolicyEstimate:
    count = len(logs.values)
    rewards = logs.values * discount ** jnp.maximum(jnp.cumsum(logs.is_step, 1) - 1, 0)
    returns, sizes = lax.stop_gradient((rewards.sum(1), abs(rewards).sum(1)))
    raw = jnp.cumsum(logs.log_ratios, 1)
    if "per_decision" not in method:
        rewards, raw = rewards.sum(1, keepdims=True), raw[:, -1:]
    log_weights = raw if clip is None else jnp.minimum(raw, jnp.log(clip))
    is_weighted = method.startswith("weighted")
    terms, influences = (_self_normalised if is_weighted else _plain)(rewards, log_weights)

    moments, spread = RunningMoments.of(terms[None]), RunningMoments.of(influences[None])
    last = lax.stop_gradient(log_weights[:, -1])
    size = ess(last)
    # The delta method's error is too small when few trajectories hold the weight.
    widening = jnp.sqrt(size / jnp.maximum(size - 3, 1)) if is_weighted else 1
    sampling, rounding = widening * standard_error(spread.sd, count), rounding_error(moments)
    value, stderr = moments.mean, jnp.hypot(sampling, rounding)

    k = tail_shape(jnp.abs(terms)[None], count)
    share = jnp.where(sampling > rounding, spread.peak_share, 0)
    name = Name("the weighted return")
    is_valid = logs.is_valid & (discount >= 0) & (discount <= 1) & (clip is None or clip >= 1)
    is_empty = (log_weights[:, 0] == -np.inf).all()
    is_zero = (terms == 0).all()[None]
    is_constant = is_zero | ((returns == returns[0]).all() & (sampling <= rounding))
    checks = (
        invalid(~is_valid, "A logged step or a setting is bad. Call it outside jit to see which."),
        invalid(
            is_empty, "All weights are zero: the new policy would follow no logged trajectory."
        ),
        *value_problems(value, stderr, abs(terms).max()[None], lambda _: name),
        *never_varied(is_constant, is_zero, np.True_, lambda _: name),
        _coarse_logs(logs, influences, sizes, last, stderr[0]),
        *tail_problems(k, share, count, lambda _: name, _ADVICE),
        _lost_mass(lax.stop_gradient(raw[:, -1])),
    )
    if is_weighted:
        weights = jnp.exp(last - last.max())[None]
        weights_k = tail_shape(weights, count)
        checks += tail_problems(
            weights_k, 1 / (weights**2).sum(1), count, lambda _: Name("the weights"), _ADVICE
        )
        k = jnp.maximum(k, weights_k)
    clipped = (raw > log_weights).any(1).mean()
    figures = value[0], stderr[0], jnp.asarray(float(count)), size, k[0], clipped
    return blanked_if_invalid(PolicyEstimate(checks, *figures, biased=clip is not None))


def _plain(
    rewards: Float[Array, "n step"], log_weights: Float[Array, "n step"]
) -> tuple[Array, Array]:
    """Each trajectory's term of the mean, and its influence on the estimate."""
    terms = (rewards * jnp.exp(jnp.where(rewards == 0, 0, log_weights))).sum(1)
    return terms, terms


def _self_normalised(
    rewards: Float[Array, "n step"], log_weights: Float[Array, "n step"]
) -> tuple[Array, Array]:
    """A trajectory that has ended keeps its last weight, as if it went on with no reward."""
    is_alive = (log_weights > -np.inf).any(0)
    weights = len(rewards) * is_alive * jax.nn.softmax(jnp.where(is_alive, log_weights, 0), axis=0)
    means = (weights * rewards).mean(0)
    return (weights * rewards).sum(1), (weights * (rewards - means)).sum(1)


def _coarse_logs(
    logs: Logs, influences: Array, sizes: Array, log_weights: Array, stderr: Array
) -> Problem:
    """`sizes` are the sums of the sizes of each trajectory's rewards, which may cancel."""
    of_ratios = jnp.linalg.norm(logs.rounding, axis=1)
    of_ratios = jnp.where(of_ratios > _FINE_RATIO, of_ratios, 0) * abs(influences)
    of_rewards = np.finfo(sizes.dtype).eps / 4 * jax.nn.softmax(log_weights) @ sizes
    return imprecise(
        lax.stop_gradient(of_ratios.mean() + of_rewards) > stderr,
        "The logged log probabilities or rewards are so large that rounding changes the result.",
        "Drop the terms that cancel",
    )


def _lost_mass(log_weights: Float[Array, " n"]) -> Any:
    weights = RunningMoments.of(jnp.exp(log_weights - log_weights.max()))
    mean = jnp.exp(log_mean(log_weights))
    error = mean * standard_error(jnp.nan_to_num(weights.sd / weights.mean), len(log_weights))
    return doubtful(
        1 - mean > _LOST_MASS_Z * error + 1e-3,
        "The mean weight is {mean:.3g} ± {error:.1g}, where 1 is expected. Much of what the new "
        "policy would do is missing from the logs, or log_prob_old is not the logging policy's.",
        mean=mean,
        error=error,
    )
