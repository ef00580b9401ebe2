"""The one call."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from jaxsample._core.arguments import as_count, as_key
from jaxsample._core.functions import TracedFunction, trace_function
from jaxsample._core.loop import ChunkedLoop
from jaxsample._core.problems import announce
from jaxsample.diagnostics._quantities import named_leaves
from jaxsample.mcmc._hmc import HMC
from jaxsample.mcmc._kernel import Kernel, dimension_of
from jaxsample.mcmc._lengths import plan_lengths, run_for
from jaxsample.mcmc._result import Result
from jaxsample.mcmc._run import Run
from jaxsample.targets import Target
from jaxsample.targets._resolve import as_starts, as_target, unconstrain_starts

Judge = str | Sequence[str] | Callable[[PyTree], PyTree] | None


def sample(
    key: Array,
    target: Any,
    init: PyTree = None,
    *,
    kernel: Kernel | None = None,
    num_chains: int | None = None,
    num_warmup: int | None = None,
    num_draws: int | None = None,
    thin: int = 1,
    constraints: PyTree = None,
    starts: PyTree = None,
    judge: Judge = None,
    progress: bool | None = None,
) -> Result:
    """Draw from `target` with many Markov chains, and say whether the draws can be trusted.

    Args:
        target: a log density of one position, a `from_numpyro` target, or a distribution.
            It may be None for a `Gibbs` of exact draws, whose chains then all start at `init`.
        init: one position, a pytree. Chains start within 2 of it in unconstrained space; integer
            leaves start at it. A function needs it. For a model it may give some of the sites.
        kernel: `HMC()` unless given.
        num_chains: 64 on a CPU and 1,024 on an accelerator, unless given. `Stretch` takes more.
        num_warmup: steps for tuning, which are not kept. The default depends on the kernel.
        num_draws: per chain, after thinning. Unless it is given, the run is doubled, at most six
            times, until the bulk ESS is 10,000. Under `jit` or `vmap` it is fixed, at
            the largest of 65,536 / num_chains, 128, and 2 / thin times the kernel's
            `default_warmup`.
        thin: keep one step in this many; the others are never stored.
        constraints: NumPyro constraints, as a pytree that matches `init` or a part of it.
        starts: exact starts in place of `init`, with one row per chain in every leaf.
        judge: the names of the quantities that `ok` and the length of the run depend on, or a
            function from one draw to them. The default is all.
        progress: True or False; by default a bar appears after two seconds.

    Raises:
        SamplingError: the result is invalid. Under `jit` or `vmap` its draws are NaN instead.

    Warns:
        SamplingWarning: the result is doubtful, and `ok` is false.
    """
    key, thin = as_key(key), as_count("thin", thin)
    kernel = HMC() if kernel is None else kernel
    if not isinstance(kernel, Kernel):
        raise TypeError(f"kernel must be a kernel object, such as js.mcmc.HMC(); got {kernel!r}.")
    has_density = target is not None
    if not has_density and kernel.needs_target:
        raise TypeError("target may be None only for a Gibbs whose updates are all exact draws.")
    target, starts = _resolve_starts(target if has_density else _flat, init, constraints, starts)
    kernel = kernel.with_constraints(target).prepare(target.log_density, target.centre)
    num_chains = _count_chains(num_chains, starts, kernel, target)
    if starts is None and not has_density:
        # Nothing says where the support ends, so the chains cannot be scattered.
        starts = jax.tree.map(
            lambda leaf: jnp.repeat(leaf[..., None], num_chains, -1), target.centre
        )
    judged = _judged_quantities(judge, target)

    lengths = plan_lengths(kernel, target, num_chains, num_warmup, num_draws, thin)

    with ChunkedLoop(progress) as loop:
        run = Run(key, kernel, target, starts, num_chains, thin, judged, loop)
        stop_reason = run_for(run, lengths)
    result = run.result(stop_reason)
    announce(result, *filter(None, [stop_reason]))
    return result


def _flat(position: PyTree) -> Array:
    return jnp.zeros(())


def _resolve_starts(
    target: Any, init: PyTree, constraints: PyTree, starts: PyTree
) -> tuple[Target, PyTree]:
    if starts is None:
        return as_target(target, init, constraints), None
    if init is not None:
        raise ValueError("Give init or starts, not both.")
    starts = as_starts(starts)
    example = None if isinstance(target, Target) else jax.tree.map(lambda leaf: leaf[0], starts)
    target = as_target(target, example, constraints)
    return target, unconstrain_starts(target, starts)


def _count_chains(num_chains: int | None, starts: PyTree, kernel: Kernel, target: Target) -> int:
    if starts is None:
        default = kernel.default_chains(dimension_of(target.centre))
        return as_count("num_chains", default if num_chains is None else num_chains)
    num_rows = jax.tree.leaves(starts)[0].shape[-1]
    if num_chains not in (None, num_rows):
        raise ValueError(f"num_chains is {num_chains}, but starts has {num_rows} rows.")
    return num_rows


def _judged_quantities(judge: Judge, target: Target) -> TracedFunction | None:
    if judge is None:
        return None
    example = target.constrain.output
    if callable(judge):
        judged = trace_function("judge", judge, example)
    else:
        names, known = [judge] if isinstance(judge, str) else list(judge), named_leaves(example)
        if unknown := [name for name in names if name not in known]:
            raise ValueError(f"judge names {unknown}, but the draws hold {list(known)}.")
        judged = trace_function(
            "judge", lambda draw: {name: named_leaves(draw)[name] for name in names}, example
        )
    if not sum(leaf.size for leaf in jax.tree.leaves(judged.output)):
        raise ValueError("judge must choose at least one quantity.")
    return judged
