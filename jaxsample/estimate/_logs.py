"""Logged steps of a policy: checking them, and clearing their padding."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jaxsample._core.arguments import as_real, is_concrete, require
from jaxsample._core.numerics.rounding import spacing
from jaxsample._core.struct import Struct
from jaxsample._core.xla.jitted import broadcasting
from jaxsample._core.xla.tuned_jit import tuned_jit


class Logs(Struct):
    """In the padding, `values` and `log_ratios` are 0.

    Attributes:
        rounding: how far rounding may have moved each log ratio.
    """

    values: Array
    log_ratios: Array
    is_step: Array
    is_valid: Array
    rounding: Array


def as_logs(name: str, values: Any, new: Any, old: Any, lengths: Any, mask: Any) -> Logs:
    """Arrays with `lengths` or a `mask`, or lists of trajectories. `name` is that of `values`."""
    given = {name: values, "log_prob_new": new, "log_prob_old": old}
    sizes = [_ragged_lengths(value) for value in given.values()]
    if sum(option is not None for option in (lengths, mask, sizes[0])) > 1:
        raise TypeError("Give only one of lengths, mask, and lists of unequal length.")
    if sizes[0] != sizes[1] or sizes[0] != sizes[2]:
        raise ValueError(f"The trajectories of {', '.join(given)} must have the same lengths.")
    if sizes[0] is not None:
        lengths = sizes[0]
        given = {
            key: [np.pad(row, (0, max(lengths) - len(row))) for row in rows]
            for key, rows in given.items()
        }
    arrays = [as_real(key, value) for key, value in given.items()]
    shape = arrays[0].shape
    if any(array.shape != shape for array in arrays) or not shape or not arrays[0].size:
        raise ValueError(
            f"{', '.join(given)} must have one shape, with one or more steps; got "
            f"{', '.join(str(array.shape) for array in arrays)}."
        )
    is_step, fits = _as_mask(shape, lengths, mask)
    logs, faults = _clear(arrays, is_step, fits)
    messages = (
        f"{name} is NaN or infinite",
        "log_prob_new is NaN or +inf",
        "log_prob_old says that the old policy could not have taken the logged action",
    )
    for message, is_bad in zip(messages, faults, strict=True):
        if is_concrete(is_bad) and np.asarray(is_bad).any():
            raise ValueError(f"{message} at index {np.argwhere(is_bad)[0].tolist()}.")
    return logs


def _ragged_lengths(rows: Any) -> list[int] | None:
    if not isinstance(rows, list | tuple) or not all(np.ndim(row) == 1 for row in rows):
        return None
    lengths = [len(row) for row in rows]
    return lengths if len(set(lengths)) > 1 else None


@broadcasting
def _as_mask(shape: tuple[int, ...], lengths: Any, mask: Any) -> tuple[Array, Any]:
    if lengths is not None:
        lengths = jnp.asarray(lengths)
        if lengths.shape != shape[:-1] or lengths.dtype.kind not in "iu":
            raise ValueError(f"lengths must be integers of shape {shape[:-1]}, one for each row.")
        fits = ((lengths >= 0) & (lengths <= shape[-1])).all()
        require(fits, f"lengths must be from 0 to the number of steps, {shape[-1]}.")
        return jnp.arange(shape[-1]) < lengths[..., None], fits
    mask = jnp.ones(shape, bool) if mask is None else jnp.asarray(mask)
    require(mask.shape == shape, f"mask must have the logs' shape, {shape}; got {mask.shape}.")
    fits = ((mask == 0) | (mask == 1)).all()
    require(fits, "mask must be true or 1 at each step, and false or 0 in the padding.")
    return mask == 1, fits


@tuned_jit()
def _clear(arrays: list[Array], is_step: Array, fits: Array) -> tuple[Logs, Array]:
    values, new, old = arrays
    faults = is_step & ~jnp.stack([jnp.isfinite(values), new < np.inf, jnp.isfinite(old)])
    dtype = jnp.result_type(values, new, old)
    log_ratios = jnp.where(is_step, new - lax.stop_gradient(old), 0).astype(dtype)
    logs = Logs(
        jnp.where(is_step, values, 0).astype(dtype),
        log_ratios,
        is_step,
        fits & ~faults.any(),
        jnp.where(is_step, spacing(abs(lax.stop_gradient(old))), 0),
    )
    return logs, faults
