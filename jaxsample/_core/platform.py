"""Where a call runs, and the sizes that suit that device."""

import jax
from jax.extend.core import get_opaque_trace_state

with jax.core.eval_context():
    _NO_TRANSFORMATION = get_opaque_trace_state()


def is_eager() -> bool:
    """Whether the caller runs outside `jit`, `vmap`, `grad` and every other transformation."""
    return bool(get_opaque_trace_state() == _NO_TRANSFORMATION)


def may_keep_arrays() -> bool:
    """Whether what is made now suits a later call too: it is not traced, nor tied to a mesh."""
    return is_eager() and jax.sharding.get_abstract_mesh().empty


def on_cpu() -> bool:
    return jax.default_backend() == "cpu"


def default_num_chains() -> int:
    """Warm-up costs a CPU in proportion to the chains; an accelerator idles with few."""
    return 64 if on_cpu() else 1024


def noise_block_size() -> int:
    """How many random numbers to draw ahead of their use: on a CPU, what stays in cache."""
    return 2**17 if on_cpu() else 2**23


def largest_intermediate() -> int:
    """How many numbers a user's function may hold in one array, for a whole batch."""
    return 2**25 if on_cpu() else 2**28


def cache_batch_size(width: int, values_in_cache: int) -> int:
    """How many rows to take through a job together. An accelerator wants all that it can hold."""
    return max(1, (values_in_cache if on_cpu() else 2**28) // width)
