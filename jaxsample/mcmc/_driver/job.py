"""From the arguments of `sample` to all that a run needs, apart from its key and lengths."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from jaxsample._core.arguments import as_arrays, as_choice, as_count
from jaxsample._core.batches import memory_batch_size, work_per_example
from jaxsample._core.numerics.namespace import on_host
from jaxsample._core.ordered import in_order_of
from jaxsample._core.parallel.devices import Devices
from jaxsample._core.platform import default_num_chains, is_eager, on_cpu
from jaxsample._core.report.names import named_leaves
from jaxsample._core.struct import Struct, static
from jaxsample._core.tracing.functions import TracedFunction, trace_function
from jaxsample._core.trees import count_rows, dimension_of, num_bytes
from jaxsample.diagnostics._shared import SCREENED_DRAWS, screened_per_chain
from jaxsample.mcmc._batched import BatchedTarget
from jaxsample.mcmc._checks.superchains import count_starts
from jaxsample.mcmc._driver.transition import Transition
from jaxsample.mcmc._kernel import Kernel
from jaxsample.mcmc._kernels.gibbs import Gibbs
from jaxsample.mcmc._kernels.hmc import HMC
from jaxsample.mcmc._kernels.random_walk import RandomWalk
from jaxsample.mcmc._kernels.stretch import Stretch
from jaxsample.mcmc._tuning.transport import Transport
from jaxsample.targets import Target
from jaxsample.targets._shared import as_starts, as_target, off_mesh, unconstrain_starts

Quantities = str | Sequence[str] | Callable[[PyTree], PyTree] | None
Store = Literal["device", "host", "moments"]

_MOST_CHAINS = 2**30
_MOST_JUDGED_ON_HOST, _MOST_REFITTED_ON_HOST = 2**23, 2**18
# In numbers computed for one chain: what a kernel adds for each coordinate, and a costly gradient.
_WORK_PER_COORDINATE, _COSTLY_WORK = 100, 200_000
# The fewest that make superchains.
_FEW_CHAINS = 32


class Job(Struct):
    """
    Attributes:
        starts: positions, ending in the chain axis; None to scatter the chains.
        kept, judged: functions of one draw; None for all of it.
        warm_starts: where a pilot left the chains, if there was one. They go on from there.
        kept_names: what the kept values are called among the judged ones.
        may_reparameterize: whether warm-up may learn a change of variables.
        transport, untransported: if `target` is another's through a transport, those two.
    """

    kernel: Kernel
    target: Target
    starts: PyTree
    kept: TracedFunction | None
    judged: TracedFunction | None
    devices: Devices
    num_chains: int = static()
    num_groups: int = static()
    batch_size: int | None = static()
    store: Store = static()
    kept_names: tuple[str, ...] = static()
    may_reparameterize: bool = static()
    warm_starts: PyTree = None
    transport: Transport | None = None
    untransported: Target | None = None

    def transported(self, transport: Transport) -> "Job":
        transport = on_host(transport)
        target = self.target.replace(held_back=None).through(jax.device_put(transport))
        return self.replace(target=target, transport=transport, untransported=self.target)

    def blank_positions(self) -> PyTree:
        def blank(leaf: Array) -> np.ndarray:
            return np.zeros((*leaf.shape, self.num_chains), leaf.dtype)

        return self.devices.split(jax.tree.map(blank, self.target.centre))

    @property
    def reparameterized(self) -> tuple[str, ...]:
        """The names of the variables whose funnels are removed."""
        names = list(self.target.stand_ins)
        if self.transport is not None:
            leaves = named_leaves(self.target.centre)
            owners = np.repeat(list(leaves), [leaf.size for leaf in leaves.values()])
            names += owners[self.transport.rescaled_coordinates()].tolist()
        return tuple(dict.fromkeys(names))

    @property
    def may_transport(self) -> bool:
        """The host learns it, from chains that it can read and that are all of one type."""
        dtypes = {leaf.dtype for leaf in jax.tree.leaves(self.target.centre)}
        is_readable = is_eager() and not self.devices.spans_processes
        return self.may_reparameterize and is_readable and len(dtypes) == 1

    @property
    def transition(self) -> Transition:
        target = BatchedTarget.of(self.target.log_density, self.batch_size)
        # A transport suits one mode, and bends any other into a ridge that seems to have no mass.
        return Transition(self.kernel, target, self.devices, may_restart=self.transport is None)

    @property
    def is_scattered(self) -> bool:
        """Whether the chains are lone ones, which start around `init`."""
        return self.starts is None and self.num_groups == self.num_chains

    @property
    def has_superchains(self) -> bool:
        return self.is_scattered and count_starts(self.num_chains) < self.num_chains

    @property
    def kept_shapes(self) -> PyTree:
        return (self.kept or self.target.to_values).output

    @property
    def judged_shapes(self) -> PyTree:
        return (self.judged or self.target.to_values).output

    @property
    def bytes_per_draw(self) -> int:
        """Of one chain: what is kept, and at most three statistics."""
        return num_bytes((self.kept_shapes, [self.target.log_density.output] * 3))

    @property
    def usual_warmup(self) -> int:
        return self.kernel.default_warmup(dimension_of(self.target.centre), self.num_chains)

    @property
    def work_per_gradient(self) -> float:
        return _work_per_gradient(self.target)

    @property
    def is_costly(self) -> bool:
        return _is_costly(self.target)

    @property
    def keeps_all(self) -> bool:
        return self.kept is None and self.store != "moments"

    @property
    def angles(self) -> tuple[str, ...]:
        """The names of the kept values that are sampled on the circle."""
        return tuple(name for name in self.target.names_of("circle") if name in self.kept_names)

    @property
    def may_draw_tails_in(self) -> bool:
        """Whether nothing that the user gave is tied to the coordinates of a position."""
        is_own = type(self.kernel) in (HMC, Stretch) or (
            type(self.kernel) is RandomWalk and self.kernel.scale is None
        )
        return is_own and self.starts is None and not self.target.names_of("drawn in")

    @property
    def is_judged_on_host(self) -> bool:
        """Whether the verdict runs on NumPy, which ends sooner than compiling it would."""
        num_screened = self.num_chains * screened_per_chain(self.num_chains)
        is_small = num_screened * dimension_of(self.judged_shapes) <= _MOST_JUDGED_ON_HOST
        # Beside an accelerator, NumPy would take longer over very many chains than they took.
        is_quick = on_cpu() or num_screened <= 2 * SCREENED_DRAWS
        return is_small and is_quick and is_eager() and self.devices.mesh is None

    @property
    def is_refitted_on_host(self) -> bool:
        """Whether HMC's metric is refitted on NumPy, so that all stages can share one program."""
        is_small = self.num_chains * dimension_of(self.target.centre) <= _MOST_REFITTED_ON_HOST
        return is_small and self.transition.can_refit_on_host and is_eager() and on_cpu()

    @property
    def is_streamed(self) -> bool:
        """Whether positions become values as they are drawn, and not all at the end."""
        return self.kept is not None or self.store != "device" or self.batch_size is not None


def set_up(
    target: Any,
    init: PyTree,
    devices: Devices,
    *,
    kernel: Kernel | None = None,
    num_chains: int | None = None,
    constraints: PyTree = None,
    starts: PyTree = None,
    keep: Quantities = None,
    judge: Quantities = None,
    store: Store = "device",
    batch_size: int | None = None,
    reparameterize: bool = False,
    lone_chains: int | None = None,
) -> Job:
    """`lone_chains` replaces the default number of chains, unless they form ensembles."""
    as_choice("store", store, ("device", "host", "moments"))
    kernel = HMC() if kernel is None else kernel
    if not isinstance(kernel, Kernel):
        raise TypeError(f"kernel must be a kernel object, such as js.mcmc.HMC(); got {kernel!r}.")
    has_density = target is not None
    if not has_density and kernel.needs_target:
        raise TypeError("target may be None only for a Gibbs whose updates are all exact draws.")
    if devices.mesh is not None:
        target, init, kernel = map(off_mesh, (target, init, kernel))
    rescales = reparameterize and type(kernel) is HMC
    target, starts = _resolve_starts(
        target if has_density else _flat, init, constraints, starts, devices, rescales
    )
    target = target.replace(has_density=has_density)
    kernel = kernel.with_constraints(target).prepare(target.log_density, target.centre)
    if isinstance(kernel, Gibbs):
        # An exact draw that rounds onto a bound is kept, so no mass is lost there.
        checked = (x for x in target.treatments if x[1] == "circle" or not kernel.is_drawn(x[0]))
        target = target.replace(treatments=tuple(checked))
    transition, dimension = Transition(kernel, target, devices), dimension_of(target.centre)
    usual = transition.default_chains(dimension)
    if usual == default_num_chains() and _is_costly(target):
        # Every chain pays for its own warm-up.
        lone_chains = lone_chains or devices.round_up(_FEW_CHAINS)
    if lone_chains and transition.num_groups(dimension, usual) == usual:
        usual = lone_chains
    num_chains = _count_chains(num_chains, starts, usual)
    num_groups = transition.num_groups(dimension, num_chains)
    if starts is None and not has_density:
        # Nothing says where the support ends, so the chains cannot be scattered.
        starts = jax.tree.map(
            lambda leaf: jnp.repeat(leaf[..., None], num_chains, -1), target.centre
        )
    kept = _chosen("keep", keep, target)
    if judge is None and kept is not None:
        judge = _latent_and(keep, kept, target)
    share = num_chains // devices.count
    batch_size = memory_batch_size(batch_size, share, target.log_density, target.to_values)
    judged = _chosen("judge", judge, target)
    for name, leaf in named_leaves((judged or target.to_values).output).items():
        if jnp.issubdtype(leaf.dtype, jnp.complexfloating):
            raise TypeError(
                f"{name} is complex. Record its two parts apart, or leave it out with keep=."
            )
    names = tuple(_kept_by_name(keep, (kept or target.to_values).output))
    sizes = num_chains, num_groups, batch_size
    return Job(kernel, target, starts, kept, judged, devices, *sizes, store, names, rescales)


def _work_per_gradient(target: Target) -> float:
    return work_per_example(target.log_density) + _WORK_PER_COORDINATE * dimension_of(target.centre)


def _is_costly(target: Target) -> bool:
    """An accelerator idles with few chains, whatever they cost."""
    return on_cpu() and _work_per_gradient(target) > _COSTLY_WORK


def _flat(position: PyTree) -> Array:
    return jnp.zeros(())


def _resolve_starts(
    target: Any, init: PyTree, constraints: PyTree, starts: PyTree, devices: Devices, rescales: bool
) -> tuple[Target, PyTree]:
    if starts is None:
        return as_target(target, init, constraints, "init", rescales), None
    if init is not None:
        raise ValueError("Give init or starts, not both.")
    given, starts = starts, as_starts(starts)
    if devices.mesh is not None:
        devices.share_of("The number of starts", count_rows(starts))
        starts = devices.split(starts, 0)
    example = (
        None
        if isinstance(target, Target)
        else in_order_of(given, jax.tree.map(lambda leaf: leaf[0], starts))
    )
    target = as_target(target, example, constraints, "starts", rescales)
    return target, unconstrain_starts(target, starts)


def _count_chains(num_chains: int | None, starts: PyTree, usual: int) -> int:
    if starts is None:
        count = usual if num_chains is None else num_chains
        return as_count("num_chains", count, maximum=_MOST_CHAINS)
    num_rows = jax.tree.leaves(starts)[0].shape[-1]
    if num_chains not in (None, num_rows):
        raise ValueError(f"num_chains is {num_chains}, but starts has {num_rows} rows.")
    return num_rows


def _chosen(keyword: str, choice: Quantities, target: Target) -> TracedFunction | None:
    if choice is None:
        return None
    example = target.to_values.output
    if callable(choice):
        in_order = target.source.in_own_order
        chosen = trace_function(keyword, lambda x: as_arrays(keyword, choice(in_order(x))), example)
    else:
        if not isinstance(choice, str | Sequence):
            raise TypeError(f"{keyword} must be names, or a function of one draw; got {choice!r}.")
        names, known = [choice] if isinstance(choice, str) else list(choice), named_leaves(example)
        if unknown := [name for name in names if name not in known]:
            hint = " For means and variances alone, pass store='moments'." * ("moments" in unknown)
            raise ValueError(f"{keyword} names {unknown}, but the draws hold {list(known)}.{hint}")
        chosen = trace_function(
            keyword, lambda draw: {name: named_leaves(draw)[name] for name in names}, example
        )
    if not sum(leaf.size for leaf in jax.tree.leaves(chosen.output)):
        raise ValueError(f"{keyword} must choose at least one quantity.")
    return chosen


def _latent_and(keep: Quantities, kept: TracedFunction, target: Target) -> Quantities:
    """What is kept is right only if all that was sampled has mixed."""

    def judged(draw: PyTree) -> PyTree:
        return named_leaves(target.source.latent(draw)) | _kept_by_name(keep, kept(draw))

    return judged


def _kept_by_name(keep: Quantities, values: PyTree) -> dict[str, Any]:
    """A function's values are set apart, as they may differ from a draw's of the same name."""
    return named_leaves({"keep": values} if callable(keep) else values)
