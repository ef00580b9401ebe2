"""Importance sampling."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, PyTree

from jaxsample import random
from jaxsample._core.arguments import as_flag, as_key, require
from jaxsample._core.distributions import is_distribution
from jaxsample._core.numerics.float64 import turns_to_float64
from jaxsample._core.numerics.rounding import coarse_density
from jaxsample._core.parallel.devices import Devices, MeshLike, as_devices
from jaxsample._core.parallel.mesh_calls import takes_mesh
from jaxsample._core.struct import Struct, static
from jaxsample._core.xla.fusion import materialize
from jaxsample._core.xla.tuned_jit import tuned_jit
from jaxsample.diagnostics._shared import FEWEST_WEIGHTS
from jaxsample.diagnostics._shared import smooth as smooth_tail
from jaxsample.direct._shared import (
    Pair,
    Watched,
    as_target_and_proposal,
    log_ratio,
    num_watched,
    rough_target,
    support_problems,
)
from jaxsample.estimate._integrand import Integrand, as_integrand
from jaxsample.estimate._result import Estimate
from jaxsample.estimate._stream import (
    Tolerance,
    as_num_samples,
    block_width,
    first_of,
    run,
    widest_block,
)
from jaxsample.estimate._verdict import blanked_if_invalid, is_large_share
from jaxsample.estimate._watch import first_draws, no_draws, of_first_device, with_rounding_checked
from jaxsample.estimate._weighted import Figures, WeightedSums

_ADVICE = "Use a wider proposal, or mix one in with js.estimate.defensive."
_PROBES = 256
# An error in the log normaliser that is let pass, however small its stderr.
_HARMLESS = 1e-3
_MOST_STORED = 2**30


class ImportanceEstimate(Estimate):
    """
    Attributes:
        ess: the weights' effective sample size. For a rare event a low one is normal.
        pareto_k: the tail shape of |f w|; when self-normalising, of w too, whichever is larger.
        log_normalizer: the log of the mean weight, which estimates the target's integral.
        log_normalizer_stderr: infinite if a plain estimate's weights are too wild to give one.
        samples: the draws, if they were asked for, and then `log_weights` for them.
    """

    ess: Array
    pareto_k: Array
    log_normalizer: Array
    log_normalizer_stderr: Array
    samples: PyTree = None
    log_weights: Array | None = None

    def _figures(self) -> list[str]:
        return [f"ESS {self.ess:,.0f}", f"Pareto k {self.pareto_k:.2f}"]


@takes_mesh
@turns_to_float64
def importance(
    key: Array,
    f: Callable[[Any], PyTree],
    target: Any,
    proposal: Any,
    num_samples: int,
    self_normalize: bool | None = None,
    *,
    smooth: bool = False,
    keep_samples: bool = False,
    tolerance: ArrayLike | None = None,
    relative_tolerance: ArrayLike | None = None,
    mesh: MeshLike = None,
    progress: bool | None = None,
) -> ImportanceEstimate:
    """The mean of `f` under `target`, from draws of `proposal` weighted by their density ratio.

    Memory does not grow with `num_samples`, unless `smooth` or `keep_samples` stores the draws.
    The tolerances, `mesh` and `progress` are those of `integrate`. A run that stores its draws is
    one step, and shows no bar.

    Args:
        target: a distribution, or a log density of one point. NaN counts as zero density.
        self_normalize: divide by the sum of the weights, not by their number. By default, only
            when `target` is a function. For a rare event, leave a normalised target plain.
        smooth: replace the largest weights by quantiles of a Pareto fit, which trades a little
            bias for less variance. The verdict is still on the raw weights.
        keep_samples: return the draws and their log weights.
    """
    count = as_num_samples(num_samples, minimum=FEWEST_WEIGHTS)
    smooth, keep_samples = as_flag("smooth", smooth), as_flag("keep_samples", keep_samples)
    if self_normalize is None:
        self_normalize = not is_distribution(target)
    pair = as_target_and_proposal("target", target, proposal)
    integrand = as_integrand(f, pair.proposal.sample.output)
    functions = integrand.function, pair.log_target, pair.proposal.sample, pair.proposal.log_prob
    devices = as_devices(mesh)
    estimator = _Importance(
        as_key(key),
        integrand,
        pair,
        Tolerance.checked(tolerance, relative_tolerance),
        count,
        block_width(count, widest_block(count, devices, *functions)),
        as_flag("self_normalize", self_normalize),
    )
    if smooth or keep_samples:
        require(
            not estimator.may_stop_early, "smooth and keep_samples need a fixed number of samples."
        )
        require(
            count <= _MOST_STORED, f"smooth and keep_samples store at most {_MOST_STORED:,} draws."
        )
        return with_rounding_checked(
            *_run_stored(devices.replicate(estimator), devices, smooth, keep_samples)
        )
    return with_rounding_checked(*run(estimator, devices, progress))


class _State(Struct):
    sums: WeightedSums
    draws: PyTree

    def combined(self) -> "_State":
        return _State(self.sums.combined(), of_first_device(self.draws))


class _Terms(Struct):
    """What each draw adds to the estimate; when self-normalising, then to the log normaliser."""

    f: Integrand
    pair: Pair
    figures: Figures | None

    def __call__(self, points: PyTree) -> Array:
        log_weights = log_ratio(*self.pair.log_densities(points))
        values = self.f(points)
        if self.figures is not None:
            log_weights -= self.figures.log_normalizer
            values = jnp.concatenate(
                [values - self.figures.value[:, None], jnp.ones_like(values[:1])]
            )
        return jnp.where(log_weights > -np.inf, values * jnp.exp(log_weights), 0)


class _Importance(Struct):
    key: Array
    f: Integrand
    pair: Pair
    tolerance: Tolerance | None
    num_samples: int = static()
    width: int = static()
    self_normalize: bool = static()

    @property
    def num_blocks(self) -> int:
        return -(-self.num_samples // self.width)

    @property
    def may_stop_early(self) -> bool:
        return self.tolerance is not None

    def start(self, lanes: int | None = None) -> _State:
        dtype = jnp.promote_types(self.f.dtype, self.pair.dtype)
        return _State(
            WeightedSums.empty(self.f.size, lanes or self.width, dtype, self.self_normalize),
            no_draws(
                self.pair.proposal.sample.output, 1, num_watched(self.num_samples, self.width)
            ),
        )

    def draw(self, block: Array) -> tuple[PyTree, Array, Array]:
        """A block's points, values and log weights."""
        points = self.pair.draw(random.fold_in(self.key, block + 1), self.width)
        log_weights = log_ratio(*self.pair.log_densities(points))
        return (
            points,
            self.f(points),
            log_weights.astype(jnp.promote_types(self.f.dtype, self.pair.dtype)),
        )

    def add(self, state: _State, block: Array) -> _State:
        counted = None
        if last := self.num_samples % self.width:
            count = jnp.where(block == self.num_blocks - 1, last, self.width)
            counted = first_of(self.width, count, state.sums.log_scale.dtype)
        points, *weighted = self.draw(block)
        values, log_weights = materialize(weighted)
        return _State(
            state.sums.add(values, log_weights, counted), first_draws(points, state.draws)
        )

    def is_done(self, state: _State) -> Array:
        assert self.tolerance is not None
        value, stderr, *_ = state.sums.figures()
        return self.tolerance.is_met(value, stderr) | jnp.isnan(value).any()

    def finish(
        self, state: _State, figures: Figures | None = None
    ) -> tuple[ImportanceEstimate, Watched]:
        sums, sample = state.sums, self.pair.proposal.sample
        figures = figures or sums.figures()
        value, stderr, ess, *normalizer = figures
        k, checks = sums.judge(self.num_samples, self.f, self.f.may_vary(sample), _ADVICE)
        if not self.self_normalize:
            # The verdict is on f w, so it does not vouch for the mean weight.
            is_wild = is_large_share(sums.weights.peak_share, sums.weights.mass)
            normalizer[1] = jnp.where(is_wild, np.inf, normalizer[1])
        terms = _Terms(self.f, self.pair, figures if self.self_normalize else None)
        errors = jnp.append(stderr, normalizer[1] + _HARMLESS) if self.self_normalize else stderr
        watched = Watched(state.draws, jnp.ones(1), sample, terms, errors)

        def log_size(points: PyTree) -> Array:
            return jnp.log(jnp.abs(self.f(points)).max(0))

        # A plain estimate needs the proposal only where f is not zero.
        factor = None if self.self_normalize else log_size
        checks += support_problems(random.fold_in(self.key, 0), self.pair, _PROBES, factor)
        draws = jax.tree.map(lambda leaf: leaf[0], state.draws)
        checks += (
            coarse_density(lax.stop_gradient(sums.log_scale)),
            rough_target(self.pair, draws),
        )
        if self.tolerance is not None:
            checks += self.tolerance.problems(value, stderr)
        count = sums.weights.mass if self.may_stop_early else jnp.asarray(float(self.num_samples))
        value, stderr = self.f.unflatten(value), self.f.unflatten(stderr)
        estimate = ImportanceEstimate(checks, value, stderr, count, ess, k, *normalizer)
        return blanked_if_invalid(estimate), watched


@tuned_jit(static_argnums=(2, 3))
def _run_stored(
    estimator: _Importance, devices: Devices, smooth: bool, keep_samples: bool
) -> tuple[ImportanceEstimate, Watched]:
    points, values, log_weights = devices.map(
        _Importance.draw, estimator, lax.iota(np.int32, estimator.num_blocks)
    )
    points, values, log_weights = jax.tree.map(
        lambda blocks: blocks.reshape(-1, *blocks.shape[2:])[: estimator.num_samples],
        (points, jnp.swapaxes(values, 1, 2), log_weights),
    )
    start = estimator.start(estimator.num_samples)
    empty, draws = start.sums, first_draws(points, start.draws)
    raw, figures = empty.add(values.T, log_weights), None
    if smooth:
        log_weights, _ = smooth_tail(log_weights)
        # Smoothing hides some of the variance, so the raw weights' error stands if it is larger.
        figures = empty.add(values.T, log_weights).figures()
        figures = figures._replace(stderr=jnp.maximum(figures.stderr, raw.figures().stderr))
    estimate, watched = devices.replicate(estimator.finish(_State(raw, draws), figures))
    if keep_samples:
        estimate = estimate.replace(samples=points, log_weights=log_weights)
    return estimate, watched
