"""What makes a run the one that a checkpoint holds.

Functions are known by their values at stored positions, within rounding. Their compiled programs
would change with the version of JAX.
"""

import dataclasses
import importlib.metadata
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from jaxsample._core.arguments import is_key
from jaxsample._core.report.names import named_leaves
from jaxsample._core.storage.checkpoint import Arrays
from jaxsample._core.storage.stored_trees import without_keys
from jaxsample._core.struct import Struct
from jaxsample._core.tracing.fingerprint import literals_of, operations_of
from jaxsample._core.tracing.functions import TracedFunction
from jaxsample._core.trees import count_rows
from jaxsample._core.xla.tuned_jit import tuned_jit
from jaxsample.mcmc._driver.draw_buffer import DrawTransform
from jaxsample.mcmc._driver.job import Job
from jaxsample.mcmc._kernel import Kernel

REPARAMETERIZED = "what is reparameterized"
_NUM_PROBES = 32
# A value may move by this many of its own roundings, and by this many times what it does when the
# position moves by a few.
_ROUNDINGS, _NUDGES, _NUDGE = 2, 2, 4
# Another version of JAX, or another kind of device, may add up in another order.
_UPGRADE_SLACK = 16
_ANGLE_SLACK = 8
_DENSITY = "the target's log density"
# These may change with JAX, NumPyro or the format, so they are compared only on the same versions.
_FAR, _NUMBER, _CODE = _FRAGILE = ("far from the chains, ", "a number in ", "the checksum of keep")
_FARTHEST = 8


def jax_in_use() -> str:
    numpyro = importlib.metadata.version("numpyro")
    return f"{jax.__version__} with NumPyro {numpyro} on {jax.local_devices()[0].device_kind}"


def settings_of(key: Array, job: Job, thin: int) -> dict[str, str]:
    """Those that must be equal, by the names that an error gives them."""
    settings = {
        "the key": f"{jax.random.key_impl(key)} {np.asarray(jax.random.key_data(key)).tolist()}",
        "the shape of a position": _shapes(job.target.centre),
        "num_chains": job.num_chains,
        "thin": thin,
        "store": "moments" if job.store == "moments" else "draws",
        "what is kept": _shapes(job.kept_shapes),
        "what is judged": _shapes(job.judged_shapes),
        "keep": "not given" if job.kept is None else "given",
        "starts": "not given" if job.starts is None else "given",
        **{name: part for name, part in _parts("kernel", job.kernel) if isinstance(part, str)},
        "the number of independent groups": job.num_groups,
    }
    if job.target.stand_ins:
        settings[REPARAMETERIZED] = ", ".join(job.target.stand_ins)
    return {name: str(value) for name, value in settings.items()}


def probe(job: Job, positions: PyTree) -> tuple[Arrays, Arrays]:
    """Numbers that must agree, and their tolerances. `positions` are a few, on the host."""
    if job.transport is not None:
        # Far out, a transport magnifies rounding.
        positions = job.transport.of_chains(positions)[0]
        job = job.replace(target=job.untransported)
    parts, target = dict(_parts("kernel", job.kernel)), job.target
    functions = {name: part for name, part in parts.items() if isinstance(part, TracedFunction)}
    values, tolerances = {}, {}
    # A nudge stretches an angle's point without turning it, so it shows none of that rounding.
    slack = _ANGLE_SLACK if target.names_of("circle") else 1
    for prefix, at in (("", positions), (_FAR, jax.tree.map(_dispersed, positions))):
        both = _evaluate(target.log_density, DrawTransform.of(job), functions, _with_nudged(at))
        for name, array in jax.device_get(both).items():
            values[prefix + name], nudged = np.split(array, 2)
            tolerances[prefix + name] = slack * _tolerance(values[prefix + name], nudged)

    numbers = {n: part for n, part in parts.items() if not isinstance(part, str | TracedFunction)}
    starts = jax.tree.map(spread_over_chains, job.devices.to_host(job.starts))
    numbers |= named_leaves({"init": target.centre} if starts is None else {"starts": starts})
    # The threshold or the chance of a rare event does not show in a few values.
    functions["the constraints or deterministic sites"] = target.to_values
    if job.kept is not None:
        functions["keep"] = job.kept
        operations = " ".join(operations_of(job.kept.program.jaxpr))
        numbers[_CODE] = np.uint32(zlib.crc32(operations.encode()))
    numbers |= {_NUMBER + name: _constants(function) for name, function in functions.items()}
    for name, number in numbers.items():
        values[name] = np.asarray(jnp.asarray(without_keys(number)))
        tolerances[name] = _tolerance(values[name][None], values[name][None])[0]
    return values, tolerances


def spread_over_chains(leaf: np.ndarray) -> np.ndarray:
    """A few chains, from first to last."""
    size = leaf.shape[-1]
    return leaf[..., np.linspace(0, size - 1, min(size, _NUM_PROBES)).astype(int)]


def other_setting(saved: Mapping[str, str], ours: Mapping[str, str]) -> str | None:
    for name in {**saved, **ours}:
        if saved.get(name) != ours.get(name):
            return (
                f"{name} is {saved.get(name, 'absent')} there, and {ours.get(name, 'absent')} here"
            )
    return None


def other_number(saved: Arrays, tolerances: Arrays, ours: Arrays, is_same_code: bool) -> str | None:
    for name in sorted(
        {**saved, **ours}, key=lambda name: (name != _DENSITY, name.startswith(_FRAGILE), name)
    ):
        if name.startswith(_FRAGILE) and not is_same_code:
            continue
        if name not in saved or name not in ours or saved[name].shape != ours[name].shape:
            return f"{name} differs"
        old, new = saved[name].astype(float), ours[name].astype(float)
        allowed = tolerances[name]
        if not is_same_code and saved[name].dtype.kind == "f":
            # Other code may give a rounding error in place of a zero.
            is_start = name.startswith(("init", "starts"))
            allowed = _UPGRADE_SLACK * (allowed + is_start * np.finfo(saved[name].dtype).eps)
        with np.errstate(invalid="ignore"):
            is_same = abs(new - old) <= allowed
        is_same |= (new == old) | (np.isnan(old) & np.isnan(new))
        if not is_same.all():
            at = np.argmin(is_same.ravel())
            return f"{name} is {old.flat[at]:.7g} there, and {new.flat[at]:.7g} here"
    return None


def _constants(function: TracedFunction) -> np.ndarray:
    sizes = [abs(np.asarray(without_keys(x), float)).sum() for x in function.captured]
    return np.array([*literals_of(function.program.jaxpr), *sizes], np.float32)


def _shapes(tree: PyTree) -> str:
    leaves = named_leaves(tree).items()
    return ", ".join(f"{name}: {leaf.dtype}{list(leaf.shape)}" for name, leaf in leaves)


def _parts(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Text for kinds and static settings; numbers and functions as they are."""
    if isinstance(value, TracedFunction):
        yield name, value
    elif isinstance(value, Struct):
        if isinstance(value, Kernel):
            yield name, type(value).__name__
        for field in dataclasses.fields(value):  # type: ignore[arg-type]
            if not field.compare:
                continue
            inner, part = f"{name}.{field.name}", getattr(value, field.name)
            if field.metadata.get("static"):
                yield inner, _as_text(part)
            else:
                yield from _parts(inner, part)
    else:
        for path, leaf in jax.tree.leaves_with_path(value, lambda x: isinstance(x, Struct)):
            inner = name + jax.tree_util.keystr(path)
            yield from _parts(inner, leaf) if isinstance(leaf, Struct) else [(inner, leaf)]


def _as_text(value: Any) -> str:
    """Never with an address in it."""
    if isinstance(value, tuple):
        return f"({', '.join(map(_as_text, value))})"
    if isinstance(value, str | int | float | np.generic | None):
        return str(value)
    return getattr(value, "__qualname__", type(value).__name__)


def _dispersed(leaf: np.ndarray) -> np.ndarray:
    """Several times as far from their mean, where a bound that has been loosened shows."""
    if leaf.dtype.kind != "f":
        return leaf
    mean, factors = leaf.mean(-1, keepdims=True), np.geomspace(2, _FARTHEST, leaf.shape[-1])
    return (mean + factors * (leaf - mean)).astype(leaf.dtype)


def _with_nudged(positions: PyTree) -> PyTree:
    """Each position, and then each moved by a few roundings, with the chain axis first."""

    def doubled(leaf: np.ndarray) -> np.ndarray:
        rows = np.moveaxis(leaf, -1, 0)
        if leaf.dtype.kind != "f":
            return np.concatenate([rows, rows])
        return np.concatenate([rows, rows * (1 + _NUDGE * np.finfo(leaf.dtype).eps)])

    return jax.tree.map(doubled, positions)


def _tolerance(values: np.ndarray, nudged: np.ndarray) -> np.ndarray:
    if values.dtype.kind != "f":
        return np.zeros((1, *values.shape[1:]), np.float32)
    with np.errstate(invalid="ignore"):
        sizes, changes = np.nan_to_num([abs(values), abs(nudged - values)], posinf=0)
    eps = np.finfo(values.dtype).eps
    return _ROUNDINGS * eps * (sizes + np.median(sizes, 0)) + _NUDGES * changes.max(0)


@tuned_jit()
def _evaluate(
    log_density: TracedFunction,
    transform: DrawTransform,
    functions: dict[str, TracedFunction],
    rows: PyTree,
) -> dict[str, Array]:
    count = count_rows(rows) // 2

    def at(index: Array) -> dict[str, Array]:
        # The next position serves a function of two.
        pair = (index, index // count * count + (index + 1) % count)
        position, other = (jax.tree.map(lambda leaf, i=i: leaf[i], rows) for i in pair)
        kept, judged = transform.of_one(position)
        values = {"the kept value": kept, "the judged value": judged}
        found = {_DENSITY: log_density(position)}
        for title, tree in values.items():
            found |= {f"{title} {name}": leaf for name, leaf in named_leaves(tree).items()}
        key = jax.random.key(index % count, impl="threefry2x32")
        for name, function in functions.items():
            arguments = _arguments(function, key, jax.tree.leaves((position, other)))
            found |= named_leaves({f"the result of {name}": function(*arguments)})
        return found

    return jax.lax.map(at, jnp.arange(2 * count))


def _arguments(function: TracedFunction, key: Array, leaves: list[Array]) -> Iterator[Array]:
    """A kernel's functions take keys, and positions or parts of them."""
    unused = list(leaves)
    for var in function.program.jaxpr.invars[len(function.captured) :]:
        wanted: Any = var.aval
        fits = [
            i for i, x in enumerate(unused) if (x.shape, x.dtype) == (wanted.shape, wanted.dtype)
        ]
        if is_key(wanted):
            yield jnp.broadcast_to(key, wanted.shape)
        else:
            yield unused.pop(fits[0]) if fits else jnp.ones(wanted.shape, wanted.dtype)
