"""One model, fitted to many data sets of one shape."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from jaxsample._core.arguments import as_arrays, as_count, as_flag, as_key, is_concrete
from jaxsample._core.batches import widest_per_example
from jaxsample._core.loop import ChunkedLoop
from jaxsample._core.memory import free_host_memory, free_memory, require_room
from jaxsample._core.numerics.float64 import reason_for_float64, widened, with_enough_precision
from jaxsample._core.numerics.narrowing import require_fit
from jaxsample._core.ordered import in_order_of, map_in_order
from jaxsample._core.parallel.devices import Devices, MeshLike, as_devices
from jaxsample._core.parallel.mesh_calls import takes_mesh
from jaxsample._core.platform import cache_batch_size, is_eager
from jaxsample._core.report.problems import warn
from jaxsample._core.tracing.functions import trace_function
from jaxsample._core.trees import dimension_of, one_step
from jaxsample.experiments._fitter import Fitter, write_rows
from jaxsample.experiments._precision import rounding_of_data
from jaxsample.experiments._result import Sweep, first_problems
from jaxsample.mcmc import Kernel
from jaxsample.mcmc._shared import FIXED_FACTOR, MOST_STEPS, Job, Quantities, Store, set_up
from jaxsample.targets import Target
from jaxsample.targets._shared import is_pandas

# The data sets fill the device, so each needs only enough chains for its superchains.
_NUM_CHAINS, _FEWEST_DRAWS = 32, 2048
_GROWTH, _MOST_RETRIES = 4, 2
_GROUP_VALUES, _WORKING_COPIES = 2**17, 8


@takes_mesh
def sweep(
    key: Array,
    target_for: Callable[[PyTree], Any] | None,
    datasets: PyTree,
    init: PyTree = None,
    *,
    kernel: Kernel | Callable[[PyTree], Kernel] | None = None,
    num_chains: int | None = None,
    num_warmup: int | None = None,
    num_draws: int | None = None,
    thin: int | None = None,
    constraints: PyTree = None,
    judge: Quantities = None,
    keep: Quantities = None,
    store: Store = "device",
    batch_size: int | None = None,
    reparameterize: bool = True,
    mesh: MeshLike = None,
    progress: bool | None = None,
) -> Sweep:
    """`js.mcmc.sample` on each data set, with its own tuning and its own `ok`, in one program.

    A fit that fails its checks runs again, at most twice, with four times the warm-up and the
    thinning, except where those were given. Under `jit` or `vmap` they start four times as large.
    If float32 would spoil any fit, all are made in float64.
    An invalid fit has NaN draws (-1 for integers), and leaves the others as they are.

    Args:
        target_for: from one data set to its target, such as `lambda y: js.from_numpyro(model, y)`
            or `lambda y: lambda x: log_density(x, y)`.
        datasets: a pytree with one row for each data set in every leaf, or a list of data sets.
        kernel: a kernel, or a function from one data set to one, as exact draws need. For a `Gibbs`
            of those alone, `target_for` may be None.
        init, constraints, judge, keep, store, batch_size, reparameterize, progress: as for
            `js.mcmc.sample`.
        num_chains: for each data set; by default 32, or what an ensemble needs.
        num_draws: per chain. By default there are 2,048 in all, or more for a slow kernel.
        mesh: the data sets are split over its devices.

    Warns:
        SamplingWarning: some fits are not `ok`.
    """
    result = quiet_sweep(
        key,
        target_for,
        datasets,
        init,
        kernel=kernel,
        num_chains=num_chains,
        num_warmup=num_warmup,
        num_draws=num_draws,
        thin=thin,
        constraints=constraints,
        judge=judge,
        keep=keep,
        store=store,
        batch_size=batch_size,
        reparameterize=reparameterize,
        mesh=mesh,
        progress=progress,
    )
    if is_concrete(result.checks) and (count := int(np.sum(~result.ok))):
        warn("\n".join([f"{count:,} of {len(result):,} fits are not ok.", *first_problems(result)]))
    return result


def quiet_sweep(*args: Any, **keywords: Any) -> Sweep:
    """`sweep` without its warning. `check_draw=` sees the shapes of a draw before any fit."""
    return with_enough_precision(lambda: _fit_all(*args, **keywords))


def _fit_all(
    key: Array,
    target_for: Callable[[PyTree], Any] | None,
    datasets: PyTree,
    init: PyTree,
    *,
    num_warmup: int | None = None,
    num_draws: int | None = None,
    thin: int | None = None,
    mesh: MeshLike = None,
    reparameterize: bool = True,
    progress: bool | None = None,
    check_draw: Callable[[PyTree], None] = lambda draw: None,
    **settings: Any,
) -> Sweep:
    key, devices = as_key(key), as_devices(mesh)
    given = _stacked(datasets)
    datasets, count = _as_datasets(given)
    order = map_in_order(lambda _: 0, given)
    if not is_eager() and settings.get("store") == "host":
        raise TypeError("store='host' needs the host: call sweep outside jit or vmap.")
    example = one_step(datasets)
    num_warmup = None if num_warmup is None else as_count("num_warmup", num_warmup, minimum=0)
    settings["reparameterize"] = as_flag("reparameterize", reparameterize) and num_warmup != 0

    def job_of(dataset: PyTree) -> Job:
        return _job(target_for, in_order_of(order, dataset), init, settings)

    job_for = trace_function("target_for", job_of, example)
    job = job_for.output
    check_draw(job.kept_shapes)

    if num_draws is None:
        slowly = job.usual_warmup // (2 * (1 if thin is None else as_count("thin", thin)))
        num_draws = max(math.ceil(_FEWEST_DRAWS / job.num_chains), slowly)
    num_draws = as_count("num_draws", num_draws)

    def lengths(factor: int) -> dict[str, np.int32]:
        warmup = factor * job.usual_warmup if num_warmup is None else num_warmup
        return {
            "num_warmup": np.int32(as_count("num_warmup", warmup, 0, MOST_STEPS)),
            "thin": np.int32(
                as_count("thin", factor if thin is None else thin, 1, MOST_STEPS // num_draws)
            ),
        }

    _require_room(job, count, num_draws, devices)
    fitter = Fitter(
        key,
        trace_function("target_for", lambda d: _without_source(job_for(d)), example),
        **lengths(1 if is_eager() else FIXED_FACTOR),
        devices=devices,
        num_draws=num_draws,
        group_size=_group_size(job, count, devices),
    )
    rows = devices.to_host(datasets) if is_eager() else datasets
    retries = _MOST_RETRIES if is_eager() and None in (num_warmup, thin) else 0
    with ChunkedLoop(progress, devices) as loop:
        fits = fitter.fit(rows, np.arange(count), loop)
        rounding = rounding_of_data(job_of, given, example, fits.ends)
        if reason_for_float64((*rounding, *fits.results.checks)):
            retries = 0
        for attempt in range(1, retries + 1):
            if len(again := np.flatnonzero(fits.is_curable)):
                longer = fitter.replace(**lengths(_GROWTH**attempt))
                write_rows(fits, again, longer.fit(rows, again, loop))
    results = fits.results if job.store == "host" else jax.tree.map(jnp.asarray, fits.results)
    results = results.replace(checks=(*rounding, *results.checks))
    return Sweep(results.checks, results, fits.num_warmup, fits.thin, rows, job_for)


def _stacked(datasets: PyTree) -> PyTree:
    """With each list of data sets as one tree of arrays, in the precision that they came in."""

    def is_list(node: Any) -> bool:
        return isinstance(node, list)

    def stacked(items: Any) -> PyTree:
        if is_pandas(items):
            return items.to_numpy()
        if not is_list(items) or not items:
            return items
        stack: Any = np.stack if is_concrete(items) else jnp.stack
        try:
            whole = jax.tree.map(lambda *rows: stack(rows), *items, is_leaf=is_list)
            return in_order_of(items[0], whole)
        except ValueError as error:
            raise ValueError(
                "The data sets must all have one shape. Pad them, and have the model mask that."
            ) from error

    if any(hasattr(leaf, "columns") for leaf in jax.tree.leaves(datasets)):
        raise TypeError("datasets holds a table. Pass each as a dict from its columns to arrays.")
    return map_in_order(stacked, datasets, is_list)


def _as_datasets(given: PyTree) -> tuple[PyTree, int]:
    if not jax.enable_x64.value:
        require_fit("datasets", given)
    datasets = widened(as_arrays("datasets", given))
    shapes = [leaf.shape for leaf in jax.tree.leaves(datasets)]
    if len({shape[:1] for shape in shapes}) != 1 or shapes[0][:1] in ((), (0,)):
        raise ValueError(
            f"Every leaf of datasets must have one row for each data set; got shapes {shapes}. Let "
            "target_for read what they all share from outside."
        )
    return datasets, shapes[0][0]


def _job(target_for: Any, dataset: PyTree, init: PyTree, settings: dict[str, Any]) -> Job:
    advice = (
        "target_for must take one data set and return a target: for example, "
        "lambda y: js.from_numpyro(model, y), or lambda y: lambda x: log_density(x, y)."
    )
    kernel = settings.get("kernel")
    if callable(kernel) and not isinstance(kernel, type):
        settings = settings | {"kernel": kernel(dataset)}
    if target_for is None:
        return set_up(None, init, Devices(), lone_chains=_NUM_CHAINS, **settings)
    if not callable(target_for) or isinstance(target_for, Target):
        raise TypeError(advice)
    try:
        target = target_for(dataset)
    except Exception as error:
        error.add_note(advice)
        raise
    if target is None or isinstance(target, jax.Array):
        raise TypeError(advice)
    return set_up(target, init, Devices(), lone_chains=_NUM_CHAINS, **settings)


def _without_source(job: Job) -> Job:
    """It holds a copy of the data, and the model by identity, which would compile again."""
    return job.replace(target=job.target.replace(source=None))


def _group_size(job: Job, count: int, devices: Devices) -> int:
    """The data sets in equal groups, each small enough to stay in a CPU's cache."""
    own = _WORKING_COPIES * dimension_of(job.target.centre)
    width = job.num_chains * max(widest_per_example(job.target.log_density), own)
    num_groups = devices.round_up(math.ceil(count / cache_batch_size(width, _GROUP_VALUES)))
    return math.ceil(count / num_groups)


def _require_room(job: Job, count: int, num_draws: int, devices: Devices) -> None:
    room = free_host_memory if job.store == "host" else free_memory
    if job.store != "moments":
        require_room(
            f"The draws of {count:,} data sets",
            2 * count * job.num_chains * num_draws * job.bytes_per_draw,
            "Store less with keep= or store=, or lower num_draws.",
            lambda: devices.min_over_processes(room()),
        )
