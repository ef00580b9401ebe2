"""What a run writes down at each draw when it does not hold all its draws on the device."""

import math
from typing import Any, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from jaxsample._core.parallel.devices import Devices
from jaxsample._core.struct import Struct, static
from jaxsample._core.tracing.functions import TracedFunction
from jaxsample._core.trees import dimension_of, write_row
from jaxsample.diagnostics._shared import screened_per_chain
from jaxsample.mcmc._batched import map_chains
from jaxsample.mcmc._driver.job import Job
from jaxsample.mcmc._driver.moments import Sums
from jaxsample.mcmc._driver.thinned import Thinned

_RING_BYTES, _LONGEST_RING = 2**24, 2**12
# Snapshots are as many as the verdict would look at, unless they would pass this many numbers.
_SNAPSHOT_NUMBERS = 2**24
_FEWEST_SNAPSHOTS = 2048


class DrawTransform(Struct):
    """From positions to what is kept and what is judged, all ending in the chain axis."""

    to_values: TracedFunction
    kept: TracedFunction | None
    judged: TracedFunction | None
    devices: Devices
    batch_size: int | None = static()

    @classmethod
    def of(cls, job: Job) -> Self:
        return cls(job.target.to_values, job.kept, job.judged, job.devices, job.batch_size)

    def __call__(self, positions: PyTree) -> tuple[PyTree, PyTree]:
        def on_device(own: DrawTransform, positions: PyTree) -> tuple[PyTree, PyTree]:
            return map_chains(own.of_one, own.batch_size, positions)

        return self.devices.shard_map(on_device, self, positions)

    def of_one(self, position: PyTree) -> tuple[PyTree, ...]:
        draw = self.to_values(position)
        return tuple(
            draw if choose is None else choose(draw) for choose in (self.kept, self.judged)
        )


class Sizes(Struct):
    """Of a buffer's parts; 0 for one that it lacks."""

    ring: int = static()
    snapshots: int = static()
    num_groups: int = static()

    @classmethod
    def of(cls, job: Job, num_draws: int | None = None) -> Self:
        """Given `num_draws`, it is for a run of just that length, whose ring holds them all."""
        row = job.num_chains * job.bytes_per_draw
        ring = num_draws or min(max(_RING_BYTES // row, 1), _LONGEST_RING)
        affordable = _SNAPSHOT_NUMBERS // (job.num_chains * dimension_of(job.judged_shapes))
        fewest = math.ceil(_FEWEST_SNAPSHOTS / job.num_chains)
        snapshots = min(screened_per_chain(job.num_chains), max(affordable, fewest))
        snapshots = min(snapshots, num_draws // 2 + 1) if num_draws else snapshots
        return cls(
            0 if job.store == "moments" else ring, 0 if job.keeps_all else snapshots, job.num_groups
        )


class DrawBuffer(Struct):
    """Its size does not grow with the run.

    Attributes:
        ring: the latest kept values and statistics, with draw n in row n % its length.
        sums: in place of the ring, when only moments are stored.
        snapshots: of the judged values, for the verdict, unless all of each draw is kept.
        is_finite: whether each judged value has been so at every draw.
    """

    ring: PyTree
    sums: Sums | None
    snapshots: Thinned | None
    is_finite: PyTree

    @classmethod
    def empty(cls, kept: PyTree, judged: PyTree, stats: PyTree, sizes: Sizes) -> Self:
        ring = jax.tree.map(lambda x: jnp.zeros((sizes.ring, *x.shape), x.dtype), (kept, stats))
        return cls(
            ring=ring if sizes.ring else None,
            sums=None if sizes.ring else Sums.empty(kept, sizes.num_groups),
            snapshots=Thinned.empty(judged, sizes.snapshots) if sizes.snapshots else None,
            is_finite=jax.tree.map(lambda leaf: jnp.ones(leaf.shape, bool), judged),
        )

    def record(self, index: Array, kept: PyTree, judged: PyTree, stats: PyTree) -> Self:
        def write(rows: Array, row: Array) -> Array:
            return write_row(rows, index % len(rows), row)

        def add(part: Any, values: PyTree) -> Any:
            return None if part is None else part.record(index + 1, values)

        return type(self)(
            ring=None if self.ring is None else jax.tree.map(write, self.ring, (kept, stats)),
            sums=add(self.sums, kept),
            snapshots=add(self.snapshots, judged),
            is_finite=jax.tree.map(lambda was, x: was & jnp.isfinite(x), self.is_finite, judged),
        )
