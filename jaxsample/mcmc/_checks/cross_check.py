"""A second opinion on a result, from NumPyro's NUTS."""

import functools
import time
from statistics import NormalDist
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float, PyTree

from jaxsample import random
from jaxsample._core.arguments import as_count, as_key
from jaxsample._core.numerics.float64 import kept_wide, precision_of, widened
from jaxsample._core.numerics.namespace import map_rows, on_host
from jaxsample._core.platform import is_eager
from jaxsample._core.report.names import Label, leaves_of, names_of
from jaxsample._core.report.problems import Checked, Problem, announce, any_occurred, doubtful
from jaxsample._core.report.tables import format_table
from jaxsample._core.struct import static
from jaxsample.diagnostics import summary
from jaxsample.diagnostics._shared import design_effect, mean_ess, quantile, stack
from jaxsample.mcmc._checks.agreement import MIN_ESS
from jaxsample.mcmc._checks.nuts import run_nuts
from jaxsample.mcmc._result import Result
from jaxsample.mcmc._tables import unwrapped
from jaxsample.targets import Target
from jaxsample.targets._shared import Density, in_working_precision

_PROBABILITIES = (0.05, 0.5, 0.95)
STATISTICS = ("mean", "sd", "5%", "50%", "95%")
_FALSE_ALARM_RATE = 1e-3
_MOST_NUTS_RHAT, _MOST_NUTS_DIVERGENCE = 1.05, 0.01
_MOST_DENSE = 100


class CrossCheck(Checked):
    """A comparison with NUTS, one row per parameter. It prints as a table.

    Attributes:
        z: parameter x statistic. Our mean, sd and 5%, 50% and 95% quantiles less those of NUTS,
            in units of the combined Monte Carlo error.
        threshold: the largest size of `z` that chance explains, allowing for how many there are.
        nuts_converged: if false, the comparison says nothing, and `ok` is false.
        nuts_seconds: the time that NUTS took, with its compilation.
    """

    names: tuple[str, ...] = static()
    mean: Float[Array, " parameter"]
    sd: Float[Array, " parameter"]
    nuts_mean: Float[Array, " parameter"]
    nuts_sd: Float[Array, " parameter"]
    z: Float[Array, "parameter statistic"]
    threshold: float
    nuts_draws: PyTree
    nuts_converged: bool
    nuts_seconds: float

    def __repr__(self) -> str:
        moments = {"mean": self.mean, "NUTS mean": self.nuts_mean}
        moments |= {"sd": self.sd, "NUTS sd": self.nuts_sd}
        columns = {"": list(self.names)}
        columns |= {k: [f"{x:#.4g}" for x in np.asarray(v)] for k, v in moments.items()}
        for statistic, scores in zip(STATISTICS, np.asarray(self.z).T, strict=True):
            columns[f"z {statistic}"] = [f"{z:+.1f}" for z in scores]
        verdict = self.problems or [f"Agrees with NUTS: every |z| is under {self.threshold:.1f}."]
        return "\n".join([format_table(columns), *verdict])


def cross_check(
    key: Array,
    target: Any,
    result: Result,
    *,
    num_chains: int = 4,
    num_warmup: int = 1000,
    num_draws: int = 2000,
) -> CrossCheck:
    """Run NumPyro's NUTS on `target` and compare its draws with `result.draws`.

    NUTS uses NumPyro's own transforms, starts and tuning. If it does not converge, it gets a second
    try with smaller steps. Right draws fail the check about once in a thousand times.

    Args:
        target: as given to `sample`. For a function, `init` and `constraints` come from `result`.
        num_chains, num_warmup, num_draws: the size of the NUTS run.

    Warns:
        SamplingWarning: the two disagree, or NUTS did not converge.
    """
    if not is_eager():
        raise TypeError("cross_check cannot run under jit or vmap. Return the result, then check.")
    sizes = (
        as_count("num_chains", num_chains),
        as_count("num_warmup", num_warmup),
        as_count("num_draws", num_draws, minimum=4),
    )
    ours = _comparable_draws(target, result)
    with precision_of(result.float64_reason):
        target = in_working_precision(target) if isinstance(target, Target) else widened(target)
        check = kept_wide(_checked_by_nuts(as_key(key), target, result, ours, sizes))
    announce(check)
    return check


def _checked_by_nuts(
    key: Array, target: Any, result: Result, ours: PyTree, sizes: tuple[int, int, int]
) -> CrossCheck:
    ours = unwrapped(ours, result.angles)
    leaves = leaves_of(ours)
    names = names_of(leaves)

    began = time.perf_counter()
    # In a centred funnel, NUTS can be wrong and still pass its own checks.
    attempts = ((len(names) <= _MOST_DENSE, 0.9, result.reparameterized), (False, 0.98, ()))
    for attempt, (dense, acceptance, non_centred) in enumerate(attempts):
        theirs, diverged = run_nuts(
            random.fold_in(key, attempt),
            target,
            result.source,
            *sizes,
            non_centred,
            dense_mass=dense,
            target_accept_prob=acceptance,
        )
        theirs = jax.block_until_ready(unwrapped(theirs, result.angles, ours))
        seconds = time.perf_counter() - began
        unconverged = _convergence(theirs, diverged)
        if not any_occurred([unconverged]):
            break

    *moments, z, our_ess = _compare(ours, theirs, result.num_groups)
    mean, sd, nuts_mean, nuts_sd = jax.device_put(moments)
    threshold = -NormalDist().inv_cdf(_FALSE_ALARM_RATE / z.size / 2)
    sizes_of_z = np.nan_to_num(np.abs(z), nan=np.inf)
    worst, statistic = np.unravel_index(sizes_of_z.argmax(), z.shape)
    disagreement = doubtful(
        (sizes_of_z.max() > threshold) & ~unconverged.occurred,
        f"The draws disagree with NUTS in {{count}} of {len(names)} parameters. The worst is the "
        f"{STATISTICS[statistic]} of {{name}}, by {{z:.1f}} standard errors, where chance explains "
        f"{threshold:.1f}. Check that both were given the same target, and every Jacobian.",
        count=np.sum(sizes_of_z.max(1) > threshold),
        name=Label(worst, leaves),
        z=sizes_of_z.max(),
    )
    too_few = doubtful(
        np.min(our_ess) < MIN_ESS,
        f"The draws have an effective sample size of {{ess:.0f}}, under {MIN_ESS}, so even a large "
        "error could pass for chance. Sample for longer.",
        ess=np.min(our_ess),
    )
    return CrossCheck(
        checks=(unconverged, disagreement, too_few),
        names=tuple(names),
        mean=mean,
        sd=sd,
        nuts_mean=nuts_mean,
        nuts_sd=nuts_sd,
        z=jax.device_put(z),
        threshold=threshold,
        nuts_draws=theirs,
        nuts_converged=not unconverged.occurred,
        nuts_seconds=seconds,
    )


def _comparable_draws(target: Any, result: Result) -> PyTree:
    """The free parameters' draws; deterministic sites follow from them."""
    if not isinstance(result, Result):
        raise TypeError(
            f"result must come from js.mcmc.sample; got {type(result).__name__}. To check other "
            "draws, pass result.replace(draws=draws)."
        )
    result.require_draws("cross_check", whole=True)
    if result.num_draws < 4:
        raise ValueError(f"cross_check needs 4 or more draws per chain; got {result.num_draws}.")
    if not isinstance(target, Target):
        if not isinstance(result.source, Density):
            raise TypeError("result comes from a model: pass its js.from_numpyro(...) as target.")
        return result.draws
    latent = target.source.sites.latent
    shapes = {name: target.to_values.output[name].shape for name in latent}
    draws = result.draws if isinstance(result.draws, dict) else {}
    if {name: draws[name].shape[2:] for name in latent if name in draws} != shapes:
        raise ValueError(f"result.draws must be a dict with the model's sites, {shapes}.")
    return {name: draws[name] for name in latent}


def _convergence(draws: PyTree, diverged: Array) -> Problem:
    table, diverged = on_host((summary(draws), diverged))
    rhat, ess = np.max(table.rhat), np.min([table.ess_bulk, table.ess_tail])
    share, moved = np.mean(diverged), np.any(table.sd > 0)
    return doubtful(
        ~(moved & (rhat < _MOST_NUTS_RHAT) & (ess >= MIN_ESS) & (share < _MOST_NUTS_DIVERGENCE)),
        "NUTS itself did not converge (R-hat {rhat:.2f}, ESS {ess:.0f}, {share:.1%} divergent), so "
        "the comparison says nothing about the draws. Give it more with num_warmup and num_draws, "
        "declare bounds as constraints, or reparameterise.",
        rhat=rhat,
        ess=ess,
        share=share,
    )


@np.errstate(all="ignore")
def _compare(ours: PyTree, theirs: PyTree, num_groups: int) -> tuple[Any, ...]:
    """On NumPy, which takes far less time than NUTS did."""
    compare = functools.partial(_compare_quantity, num_groups=num_groups)
    return map_rows(compare, stack(on_host(ours)), stack(on_host(theirs)))


def _compare_quantity(ours: Any, theirs: Any, num_groups: int) -> tuple[Any, ...]:
    """Each statistic is the mean of a function of the draws, with its variance pooled over both."""
    origin = theirs[0, 0]
    ours, theirs = ours - origin, theirs - origin
    ordered: Any = np.sort(np.concatenate([ours.ravel(), theirs.ravel()]))
    unit = ordered[-1] - ordered[0]

    def functions(draws: Any) -> Any:
        above = [draws > quantile(ordered, probability) for probability in _PROBABILITIES]
        return np.stack([draws / unit, ((draws - ordered.mean()) / unit) ** 2, *above])

    def our_ess(values: Any) -> Any:
        return mean_ess(values) / design_effect(values, num_groups)

    def score(first: Any, second: Any) -> Any:
        variance = np.concatenate([first.ravel(), second.ravel()]).var()
        error = np.sqrt(variance * (1 / our_ess(first) + 1 / mean_ess(second)))
        return np.where(variance == 0, 0, (first.mean() - second.mean()) / error)

    # Such as the diagonal of a correlation matrix, which varies only by rounding.
    is_constant = unit <= 16 * np.finfo(ordered.dtype).eps * np.abs(origin)
    z = np.where(is_constant, 0, map_rows(score, functions(ours), functions(theirs)))
    moments = (ours.mean() + origin, ours.std(), theirs.mean() + origin, theirs.std())
    return *moments, z, np.where(is_constant, ours.size, our_ess(ours))
