"""The one call."""

import os
from typing import Any

from jaxtyping import Array, PyTree

from jaxsample._core.arguments import as_count, as_flag, as_key
from jaxsample._core.loop import ChunkedLoop
from jaxsample._core.numerics.float64 import with_enough_precision
from jaxsample._core.parallel.devices import MeshLike, as_devices
from jaxsample._core.parallel.mesh_calls import takes_mesh
from jaxsample._core.platform import is_eager
from jaxsample._core.report.problems import announce
from jaxsample.mcmc._driver.checkpointer import SaveSchedule
from jaxsample.mcmc._driver.identity import REPARAMETERIZED
from jaxsample.mcmc._driver.job import Quantities, Store, set_up
from jaxsample.mcmc._driver.lengths import plan_lengths
from jaxsample.mcmc._driver.whole_run import WholeRun
from jaxsample.mcmc._kernel import Kernel
from jaxsample.mcmc._result import Result
from jaxsample.targets._shared import rescaling_only, without_circles


@takes_mesh
def sample(
    key: Array,
    target: Any,
    init: PyTree = None,
    *,
    kernel: Kernel | None = None,
    num_chains: int | None = None,
    num_warmup: int | None = None,
    num_draws: int | None = None,
    ess: int | None = None,
    thin: int = 1,
    constraints: PyTree = None,
    starts: PyTree = None,
    judge: Quantities = None,
    keep: Quantities = None,
    store: Store = "device",
    batch_size: int | None = None,
    reparameterize: bool = True,
    mesh: MeshLike = None,
    checkpoint: str | os.PathLike[str] | None = None,
    checkpoint_seconds: float | None = None,
    progress: bool | None = None,
) -> Result:
    """Draw from `target` with many Markov chains, and say whether the draws can be trusted.

    Outside `jit`, a run that float32 would spoil is made again in float64, and one that falls short
    of heavy tails is made again in variables that reach them. The result says so.

    Args:
        target: a log density of one position, a `from_numpyro` target, or a distribution.
            It may be None for a `Gibbs` of exact draws, whose chains then all start at `init`.
        init: one position, a pytree. Chains start within 2 of it in unconstrained space; integer
            leaves start at it. A function needs it. For a model it may give some of the sites.
        kernel: `HMC()` unless given.
        num_chains: unless given, 64 on a CPU, or 32 for a costly target, and 1,024 on each
            accelerator. `Stretch` takes more.
        num_warmup: steps for tuning, which are not kept. The default depends on the kernel.
        num_draws: per chain, after thinning. Unless it is given, the run grows until it reaches
            `ess`. Under `jit` or `vmap` it cannot, and takes 65,536 draws in all or more.
        ess: the bulk ESS to stop at, once the chains pass their checks. The default is 10,000, or
            as little as 1,000 where that is costly.
        thin: keep one step in this many; the others are never stored.
        constraints: NumPyro constraints, as a pytree that matches `init` or a part of it.
        starts: exact starts in place of `init`, with one row per chain in every leaf.
        judge: the names of the quantities that `ok` and the length of the run depend on, or a
            function from one draw to them. The default is all that is sampled or kept.
        keep: the quantities to store, chosen in the same way. The default is all.
        store: "device"; "host", which moves the draws into NumPy arrays as they come; or
            "moments", which stores no draws, and fills `result.moments`.
        batch_size: how many of a device's chains go through the target at a time. By default all
            do, unless its intermediate arrays would be very large.
        reparameterize: whether `HMC` learns to remove the funnels of sampled scales. The draws are
            of your own variables either way.
        mesh: a `jax.sharding.Mesh` or a list of devices, over which the chains are split.
        checkpoint: a folder. The run is saved there as it goes, and the same call resumes it; with
            a larger `num_draws`, it extends it.
        checkpoint_seconds: the time between saves. The default is 10, or more if saving is slow.
        progress: True or False; by default a bar appears after two seconds.

    Raises:
        SamplingError: the result is invalid. Under `jit` or `vmap` its draws are NaN instead.
        ValueError: among others, if the checkpoint is damaged or belongs to another run.
        OSError: the checkpoint could not be written.

    Warns:
        SamplingWarning: the result is doubtful, and `ok` is false.
    """
    key, thin, devices = as_key(key), as_count("thin", thin), as_devices(mesh)
    if not is_eager() and (checkpoint is not None or store == "host"):
        raise TypeError(
            "checkpoint and store='host' need the host: call sample outside jit or vmap."
        )
    ess = None if ess is None else as_count("ess", ess)
    num_warmup = None if num_warmup is None else as_count("num_warmup", num_warmup, minimum=0)
    # With no warm-up, the chains have to go on from their starts, and can learn nothing.
    rescales = as_flag("reparameterize", reparameterize) and num_warmup != 0
    first_schedule = SaveSchedule.checked(checkpoint, checkpoint_seconds)

    def attempt() -> Result:
        schedule = first_schedule and first_schedule.in_working_precision()
        own_target, own_constraints, count, may_rescale = target, constraints, num_chains, rescales
        if record := schedule and schedule.last_record():
            if num_chains is None and starts is None:
                # The default depends on the devices, which may have changed.
                count = int(record["settings"]["num_chains"])
            if not record.get("has_circles"):
                own_target, own_constraints = without_circles(target, constraints)
            may_rescale &= record.get("may_reparameterize", REPARAMETERIZED in record["settings"])
        job = set_up(
            own_target,
            init,
            devices,
            kernel=kernel,
            num_chains=count,
            constraints=own_constraints,
            starts=starts,
            keep=keep,
            judge=judge,
            store=store,
            batch_size=batch_size,
            reparameterize=may_rescale,
        )
        if record:
            # Format 3 left multivariate normals as they were written.
            saved = f", {record['settings'].get(REPARAMETERIZED)}, "
            job = job.replace(
                target=rescaling_only(job.target, lambda name: f", {name}, " in saved)
            )
        lengths = plan_lengths(job, num_warmup, num_draws, ess, thin, schedule is not None)
        with ChunkedLoop(progress, devices) as loop:
            return WholeRun(key, job, thin, lengths, loop, schedule).result()

    result = with_enough_precision(attempt)
    announce(result, *filter(None, [result.stop_reason]))
    return result
