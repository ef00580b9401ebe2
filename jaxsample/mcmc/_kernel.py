"""The protocol that every kernel follows. Kernels act on all chains at once, and every leaf of a
position, a state or an info ends in the chain axis."""

import copy
import math
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PyTree

from jaxsample._core.arguments import as_key
from jaxsample._core.distributions import nan_as_impossible
from jaxsample._core.platform import default_num_chains
from jaxsample._core.report.problems import Problem
from jaxsample._core.struct import Struct
from jaxsample._core.tracing.functions import TracedFunction, require_scalar, trace_function
from jaxsample._core.trees import one_of, tree_where
from jaxsample._core.xla.fusion import round_once
from jaxsample._core.xla.tuned_jit import tuned_jit
from jaxsample.mcmc._batched import BatchedTarget, LogDensity
from jaxsample.mcmc._tuning.stragglers import restart_stragglers
from jaxsample.targets import Target


class State(Struct):
    """What chains carry from step to step. Any pytree with these two attributes will do."""

    position: PyTree
    log_density: Float[Array, " chain"]


class Info(Struct):
    """What one step reports. `diverged` is None for kernels that cannot diverge."""

    acceptance: Float[Array, " chain"]
    diverged: Bool[Array, " chain"] | None


class Report(NamedTuple):
    """A kernel's own results, and its reasons for doubt."""

    outputs: dict[str, Array]
    checks: tuple[Problem, ...]


class Kernel(Struct):
    """Base class of kernels. A subclass lists its settings as fields and writes `noise` and `move`.

    `target` is always a log density of one unconstrained position.
    """

    @property
    def needs_target(self) -> bool:
        """Whether it reads the target at all."""
        return True

    @property
    def follows_target(self) -> bool:
        """Whether it keeps any target that it is given invariant, as tempering needs."""
        return True

    @property
    def is_memoryless(self) -> bool:
        """Whether `init` can rebuild its state from the positions, as nesting needs."""
        return type(self).init is Kernel.init

    def with_constraints(self, target: Target) -> Self:
        """Before `prepare`: move settings that are in the user's values to unconstrained space."""
        return self

    def prepare(self, target: TracedFunction, position: PyTree) -> Self:
        """Refuse a target that does not suit, and trace the user's functions for one position."""
        return self

    def default_chains(self, dimension: int) -> int:
        """How many chains to run when the user does not say."""
        return default_num_chains()

    def num_groups(self, dimension: int, num_chains: int) -> int:
        """Chain i may depend on others of the same i % num_groups. Refuse a count that is unfit."""
        return num_chains

    def default_warmup(self, dimension: int, num_chains: int) -> int:
        """How many warm-up steps to take when the user does not say."""
        return 1000

    def init(self, target: LogDensity, positions: PyTree) -> Any:
        """The state at `positions`. Call it again when the target changes."""
        return State(positions, log_densities(target, positions))

    def rescale(self, target: LogDensity, state: Any, base: LogDensity, factor: Array) -> Any:
        """`init` for a target that is `factor` times as far from a cheap `base` as the state's."""
        return self.init(target, state.position)

    def init_tuning(self, state: Any) -> Any:
        """What `adapt` learns. It is kept apart from the state, so that it survives `init`."""
        return None

    def noise(self, key: Array, state: Any) -> PyTree:
        """One step's random numbers, or just keys. It may read only the shapes of `state`."""
        raise NotImplementedError

    def move(self, noise: Any, target: LogDensity, state: Any, tuning: Any) -> tuple[Any, Info]:
        """One transition, which leaves the target invariant."""
        raise NotImplementedError

    def adapt(self, tuning: Any, state: Any, info: Any, progress: Array) -> Any:
        """Learn from all chains after a warm-up step; `progress` rises to 1 at the last."""
        return tuning

    def refresh(self, tuning: Any) -> Any:
        """The tuning for a target that has just changed, so that `adapt` soon refits it."""
        return tuning

    def restart(self, state: Any, earlier: Array) -> Any:
        """Early in warm-up, move chains that are stuck since their `earlier` log densities."""
        return restart_stragglers(state, earlier)

    def tally(self, state: Any, info: Any) -> PyTree:
        """Numbers to add up over the steps after warm-up, for `report`."""
        return None

    def report(self, tuning: Any, totals: PyTree) -> Report:
        """Outputs and checks for the result, from the totals of `tally`."""
        return Report({}, ())

    def check(self, state: Any) -> tuple[Problem, ...]:
        """Problems with the first state, and with settings that were traced."""
        return ()

    def step(self, key: Array, target: LogDensity, state: Any, tuning: Any) -> tuple[Any, Info]:
        """`move` after `noise`, for users' own loops."""
        position = one_of(state.position)
        traced = trace_function("target", target, position)
        require_scalar("target", traced)
        kernel = self.with_constraints(target) if isinstance(target, Target) else self
        return _step(as_key(key), kernel.prepare(traced, position), traced, state, tuning)

    def _with(self, **fields: Any) -> Self:
        """`replace` for fields that are already in the form that `__post_init__` gives."""
        changed = copy.copy(self)
        vars(changed).update(fields)
        return changed


class Wrapper(Kernel):
    """Base class of kernels that hold others, from whose needs their sizes follow."""

    def default_chains(self, dimension: int) -> int:
        needs = (kernel.default_chains(size) for size, kernel in self._kernels(dimension))
        return max(needs, default=default_num_chains())

    def num_groups(self, dimension: int, num_chains: int) -> int:
        groups = (kernel.num_groups(size, num_chains) for size, kernel in self._kernels(dimension))
        return math.gcd(num_chains, *groups)

    def default_warmup(self, dimension: int, num_chains: int) -> int:
        needs = (k.default_warmup(size, num_chains) for size, k in self._kernels(dimension))
        return max([self._least_warmup(dimension), *needs])

    def _kernels(self, dimension: int) -> list[tuple[int, Kernel]]:
        """Each inner kernel, after the dimension that it moves."""
        raise NotImplementedError

    def _least_warmup(self, dimension: int) -> int:
        raise NotImplementedError


def log_densities(target: LogDensity, positions: PyTree) -> Float[Array, " chain"]:
    """The log density of each chain, with NaN counted as -inf."""
    return BatchedTarget.of(target).value(positions)


def require_nestable(name: str, kernel: Any, is_tempered: bool) -> None:
    if not isinstance(kernel, Kernel):
        raise TypeError(f"{name} must be a kernel object, such as js.mcmc.HMC(); got {kernel!r}.")
    if not kernel.is_memoryless:
        raise ValueError(
            f"{name} cannot be {type(kernel).__name__}, which has to be outermost. If it is yours, "
            "and its state follows from the positions alone, give it is_memoryless = True."
        )
    if is_tempered and not kernel.follows_target:
        raise ValueError(
            f"{name} has exact draws, which know nothing of the temperature. Give those blocks a "
            "kernel, such as js.mcmc.Enumeration or js.mcmc.HMC."
        )


def accept_or_reject[AnyState](
    uniform: Float[Array, " chain"],
    log_ratio: Float[Array, " chain"],
    proposal: AnyState,
    state: AnyState,
) -> tuple[AnyState, Float[Array, " chain"]]:
    """The Metropolis rule: each chain's next state, and its probability of accepting."""
    acceptance = jnp.exp(jnp.minimum(nan_as_impossible(log_ratio), 0))
    # Or XLA evaluates the density again for every coordinate, and may accept only some.
    acceptance = round_once(acceptance)
    accepted = uniform < acceptance
    return tree_where(accepted, proposal, state), acceptance


@tuned_jit()
def _step(
    key: Array, kernel: Kernel, target: TracedFunction, state: Any, tuning: Any
) -> tuple[Any, Info]:
    return kernel.move(kernel.noise(key, state), target, state, tuning)
