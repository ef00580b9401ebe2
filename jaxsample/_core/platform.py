"""Every choice that depends on the device, in one place."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
from jax.extend.core import get_opaque_trace_state
from jaxtyping import Array

P = ParamSpec("P")
R = TypeVar("R")

# XLA stops at 256-bit vectors unless asked; where the processor has 512, noise is 1.4x faster.
_CPU_OPTIONS = {"xla_cpu_prefer_vector_width": 512}
# The older emitters, where they exist, compile in two thirds of the time but make slower loops.
_QUICK_CPU_OPTIONS = (
    {"xla_cpu_use_fusion_emitters": False} if jax.__version_info__ < (0, 11) else {}
)

with jax.core.eval_context():
    _NO_TRANSFORMATION = get_opaque_trace_state()


def is_bare() -> bool:
    """Whether the caller runs outside `jit`, `vmap`, `grad` and every other transformation."""
    return bool(get_opaque_trace_state() == _NO_TRANSFORMATION)


def on_cpu() -> bool:
    return jax.default_backend() == "cpu"


def tuned_jit(
    runs_briefly: bool = False, **jit_options: Any
) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """`jax.jit` with this platform's compiler options, which only an outermost call may set.

    For a program that `runs_briefly`, the time to compile matters more than the time to run.
    """
    options = _CPU_OPTIONS | (_QUICK_CPU_OPTIONS if runs_briefly else {})

    def decorate(function: Callable[P, R]) -> Callable[P, R]:
        plain = jax.jit(function, **jit_options)
        for_cpu = jax.jit(function, compiler_options=options, **jit_options)

        @functools.wraps(function)
        def call(*args: P.args, **kwargs: P.kwargs) -> R:
            return (for_cpu if is_bare() and on_cpu() else plain)(*args, **kwargs)

        return call

    return decorate


def default_num_chains() -> int:
    """Warm-up costs a CPU in proportion to the chains; an accelerator idles with few."""
    return 64 if on_cpu() else 1024


def noise_block_size() -> int:
    """How many random numbers to draw ahead of their use: on a CPU, what stays in cache."""
    return 2**17 if on_cpu() else 2**23


def free_memory() -> int:
    """Bytes that the default device can still allocate."""
    stats = jax.local_devices()[0].memory_stats()
    if stats and "bytes_limit" in stats:
        return int(stats["bytes_limit"] - stats["bytes_in_use"])
    import psutil

    return int(psutil.virtual_memory().available)


def matmul(left: Array, right: Array) -> Array:
    """A matrix product at full precision; GPUs and TPUs default to less."""
    return jnp.matmul(left, right, precision=jax.lax.Precision.HIGHEST)
