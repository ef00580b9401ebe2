"""What decoding returns. In every result, a row that is not `ok` has its reason in `problems`."""

from typing import ClassVar

from jaxtyping import Array, PyTree

from jaxsample._core.report.problems import RowChecked
from jaxsample.decoding._faults import MESSAGES


class _Decoded(RowChecked):
    MESSAGES: ClassVar = MESSAGES


class Draw(_Decoded):
    """One token for each row.

    Attributes:
        tokens: int32, shaped like the logits without their last axis; -1 in a failed row.
        log_probs: each token's log probability, if asked for; NaN in a failed row.
        top_tokens: the `top_n` likeliest tokens, best first; -1 where fewer are possible.
        top_log_probs: their log probabilities; -inf where fewer are possible.
    """

    _COLUMNS: ClassVar = ("tokens", "log_probs")
    tokens: Array
    log_probs: Array | None = None
    top_tokens: Array | None = None
    top_log_probs: Array | None = None


class Verification(_Decoded):
    """The outcome of one speculative step.

    Attributes:
        tokens: the accepted drafts, then one token from the target, then -1.
        num_accepted: how many drafts were accepted; -1 in a failed row, which has no tokens.
    """

    _COLUMNS: ClassVar = ("num_accepted", "tokens")
    tokens: Array
    num_accepted: Array


class Generation(_Decoded):
    """New text. A failed row keeps what it had generated until then.

    Attributes:
        tokens: (..., max_new_tokens), with the end token kept and -1 after it.
        lengths: how many tokens each row generated.
        ended: whether the row stopped at an end token.
        log_probs: shaped like `tokens`, with 0 in the padding, so that a row can be summed.
        cache: each row's, after it has read the row's prompt and `tokens`, and nothing else.
        logits: the model's for the token after those.
    """

    _COLUMNS: ClassVar = ("lengths", "ended", "tokens")
    tokens: Array
    lengths: Array
    ended: Array
    log_probs: Array | None
    cache: PyTree
    logits: Array
