"""Bias, mask and penalties: what changes the logits before they are filtered."""

from collections.abc import Mapping, Sequence
from typing import Any, TypedDict

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from jaxsample._core.arguments import Shape, is_concrete, is_finite, working_dtype
from jaxsample._core.batches import map_batches
from jaxsample._core.report.problems import fault_if, first_fault
from jaxsample._core.struct import Struct
from jaxsample.decoding._arguments import (
    Rule,
    as_array,
    as_row_setting,
    as_token_ids,
    require_rows,
    to_int32,
    to_rows,
)
from jaxsample.decoding._batches import batch_for_one_pass
from jaxsample.decoding._faults import Fault

_FINITE = Rule(is_finite, "finite")
_RULES = {
    "repetition_penalty": Rule(
        lambda r: (r > 1e-37) & (r < np.inf), "finite and above 0 (1 is none)"
    ),
    "presence_penalty": _FINITE,
    "frequency_penalty": _FINITE,
}
_NO_PENALTY = {"repetition_penalty": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.0}
_HISTORIES = ("prompt_tokens", "output_tokens")
_DROP_PADDING: dict[str, Any] = {"mode": "drop", "wrap_negative_indices": False}


class AdjustmentOptions(TypedDict, total=False):
    """Keywords that change the logits, each given once for all rows or for each row.

    Attributes:
        bias: added to the logits; shaped (V,) or like them, or dicts from token id to bias.
        allowed: a boolean mask, shaped (V,) or like the logits.
        repetition_penalty: divides the positive logits, and multiplies the negative ones, of
            tokens in the prompt or the output.
        presence_penalty: subtracted once from each token in the output.
        frequency_penalty: subtracted for each time that a token is in the output.
        prompt_tokens: ids shaped (..., length), padded with -1.
        output_tokens: the same, for what has been generated so far.
    """

    bias: ArrayLike | Mapping[int, float] | Sequence[Mapping[int, float]] | None
    allowed: ArrayLike | None
    repetition_penalty: ArrayLike | None
    presence_penalty: ArrayLike | None
    frequency_penalty: ArrayLike | None
    prompt_tokens: ArrayLike | None
    output_tokens: ArrayLike | None


class Adjustments(Struct):
    """`penalties` is empty or holds all three; `histories` holds those that were given."""

    bias: Array | None
    allowed: Array | None
    penalties: dict[str, Array]
    histories: dict[str, Array]

    def flattened(self, batch: Shape, dtype: np.dtype) -> "Adjustments":
        def per_token(values: Array) -> Array:
            return values if values.ndim == 1 else to_rows(values, batch, values.shape[-1:])

        return Adjustments(
            jax.tree.map(per_token, self.bias),
            jax.tree.map(per_token, self.allowed),
            jax.tree.map(lambda value: to_rows(value, batch).astype(dtype), self.penalties),
            jax.tree.map(lambda ids: to_rows(to_int32(ids), batch, ids.shape[-1:]), self.histories),
        )

    def counting(self, prompts: Array, outputs: Array) -> "Adjustments":
        """With more tokens in the two histories."""
        histories = {
            name: jnp.concatenate([self.histories.get(name, ids[:, :0]), ids], 1)
            for name, ids in zip(_HISTORIES, (prompts, outputs), strict=True)
        }
        return self.replace(histories=histories)

    def apply(self, logits: Float[Array, "rows width"]) -> Float[Array, "rows width"]:
        dtype = working_dtype(logits.dtype)
        if self.bias is not None:
            logits = logits.astype(dtype) + self.bias.astype(dtype)
        if self.allowed is not None:
            # A NaN means that the model broke, even where it is masked.
            logits = jnp.where(self.allowed | jnp.isnan(logits), logits, -np.inf)
        return self._penalise(logits.astype(dtype)) if self.penalties else logits

    def fault(self, width: int) -> Array:
        return first_fault(
            jnp.zeros((), np.int8),
            *(fault_if(~_RULES[n].holds(p), Fault.PENALTIES) for n, p in self.penalties.items()),
            *(fault_if((ids >= width).any(1), Fault.TOKEN_ID) for ids in self.histories.values()),
        )

    def _penalise(self, logits: Array) -> Array:
        """Rewrite only the tokens that were seen. Repeats of a token all write the same value."""
        nothing = jnp.zeros((len(logits), 0), np.int32)
        prompts, outputs = (self.histories.get(name, nothing) for name in _HISTORIES)
        seen, width = jnp.concatenate([prompts, outputs], 1), logits.shape[1]

        def count(outputs: Array, seen: Array) -> Array:
            return jnp.zeros(width, np.int32).at[outputs].add(1, **_DROP_PADDING)[seen]

        counts = map_batches(jax.vmap(count), (outputs, seen), batch_for_one_pass(width))
        repetition, presence, frequency = (self.penalties[name][:, None] for name in _RULES)
        rows = jnp.arange(len(logits))[:, None]
        before = logits[rows, seen]
        # An infinity stays as it is, and out of the gradient.
        finite = jnp.where(jnp.isinf(before), 0, before)
        after = jnp.where(finite > 0, finite / repetition, finite * repetition)
        after = after - frequency * counts - presence * (counts > 0)
        return logits.at[rows, seen].set(
            jnp.where(jnp.isinf(before), before, after), **_DROP_PADDING
        )


def as_adjustments(
    options: Mapping[str, Any], shape: Shape, dtype: np.dtype, keeps_history: bool = False
) -> Adjustments:
    """Check `options` for logits of `shape`. A caller that `keeps_history` adds its own."""
    if unknown := options.keys() - AdjustmentOptions.__optional_keys__:
        known = ", ".join(AdjustmentOptions.__annotations__)
        raise TypeError(f"Unknown keyword {min(unknown)!r}. Those that adjust logits are {known}.")
    given = {name: value for name, value in options.items() if value is not None}
    batch, width = shape[:-1], shape[-1]
    histories = {n: as_token_ids(n, given[n], width) for n in _HISTORIES if n in given}
    for name, ids in histories.items():
        require_rows(name, ids.shape[:-1], batch)
    penalties = {}
    if given.keys() & _RULES.keys():
        for name, rule in _RULES.items():
            penalties[name] = as_row_setting(
                name, given.get(name, _NO_PENALTY[name]), rule, batch, dtype
            )
            if not keeps_history:
                _require_history(name, penalties[name], histories)
    return Adjustments(
        _as_bias(given["bias"], shape, dtype) if "bias" in given else None,
        _as_mask(given["allowed"], shape) if "allowed" in given else None,
        penalties if histories or keeps_history else {},
        histories,
    )


def _require_history(name: str, penalty: Any, histories: Mapping[str, Any]) -> None:
    """A penalty with nothing to count would do nothing, without a word."""
    counted = _HISTORIES if name == "repetition_penalty" else _HISTORIES[1:]
    is_off = isinstance(penalty, np.ndarray) and (penalty == _NO_PENALTY[name]).all()
    if not is_off and not histories.keys() & set(counted):
        raise ValueError(
            f"{name} needs {' or '.join(counted)}, the ids that it counts. Before the first "
            "token, pass an array of -1."
        )


def _as_bias(bias: Any, shape: Shape, dtype: np.dtype) -> Any:
    if isinstance(bias, Mapping):
        bias = _dense_bias(bias, shape[-1], dtype)
    elif isinstance(bias, list | tuple) and bias and all(isinstance(b, Mapping) for b in bias):
        bias = [_dense_bias(row, shape[-1], dtype) for row in bias]
    bias = _as_per_token("bias", bias, shape)
    if bias.dtype.kind not in "fiu" and bias.dtype != jnp.bfloat16:
        raise TypeError(f"bias must hold numbers; got {bias.dtype}. A mask goes in allowed=.")
    return bias


def _dense_bias(bias: Mapping[int, Any], width: int, dtype: np.dtype) -> Any:
    ids, values = as_token_ids("bias", list(bias), width), list(bias.values())
    if (ids < 0).any():
        raise ValueError(f"bias has the negative token id {min(bias)}.")
    if not is_concrete(values):
        return jnp.zeros(width, dtype).at[ids].set(jnp.asarray(values, dtype))
    dense = np.zeros(width, dtype)
    dense[ids] = values
    return dense


def _as_mask(allowed: Any, shape: Shape) -> Any:
    if (dtype := as_array("allowed", allowed).dtype).kind != "b":
        raise TypeError(
            f"allowed must be a boolean mask over the tokens; got {dtype}. From a list "
            "of ids, make it with jnp.zeros(V, bool).at[ids].set(True)."
        )
    return _as_per_token("allowed", allowed, shape)


def _as_per_token(name: str, values: Any, shape: Shape) -> Any:
    may_repeat, values = not isinstance(values, Sequence), as_array(name, values)
    if values.shape[-1:] != shape[-1:]:
        raise ValueError(
            f"{name} must have one entry for each of the {shape[-1]} tokens on its last axis; "
            f"got shape {values.shape}."
        )
    require_rows(name, values.shape[:-1], shape[:-1], may_repeat)
    return values
