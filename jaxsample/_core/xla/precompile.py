"""Compiling a job's programs side by side, before the first of them runs."""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
from jaxtyping import PyTree

_POOL: contextvars.ContextVar[ThreadPoolExecutor | None] = contextvars.ContextVar(
    "pool", default=None
)
# JAX's cache goes by these too, and a `with` block sets them for its own thread only.
_SETTINGS: tuple[Any, ...] = (
    jax.enable_x64,
    jax.default_matmul_precision,
    jax.numpy_rank_promotion,
)


def precompile(call_programs: Callable[[], Any], job: PyTree, *sizes: int) -> None:
    """Start compiling each `tuned_jit` program of `call_programs`, unless `job` has been seen.

    There the programs return shapes. A real call finds its program in JAX's cache, or waits for it.
    """
    leaves, structure = jax.tree.flatten(job)
    # Shapes do not say where an array is pinned, so the real calls would compile again.
    if any(getattr(leaf, "committed", False) for leaf in leaves):
        return
    seen = _record(structure, *map(jax.typeof, leaves), sizes)
    if seen:
        return
    seen.append(True)
    pool = ThreadPoolExecutor(thread_name_prefix="jaxsample-compiler")
    token = _POOL.set(pool)
    try:
        call_programs()
    finally:
        _POOL.reset(token)
        pool.shutdown(wait=False)


def run_or_precompile(program: Any, *args: Any, **kwargs: Any) -> Any:
    if (pool := _POOL.get()) is None:
        return program(*args, **kwargs)
    traced = program.trace(*args, **kwargs)
    lowered = traced.lower()
    # Once the main thread has ended, a pool takes no work. The real call then compiles.
    with contextlib.suppress(RuntimeError):
        pool.submit(_compile, lowered, [setting.value for setting in _SETTINGS])
    return traced.out_info


def _compile(lowered: jax.stages.Lowered, values: list[Any]) -> None:
    with contextlib.ExitStack() as stack:
        for setting, value in zip(_SETTINGS, values, strict=True):
            stack.enter_context(setting(value))
        lowered.compile()


@functools.lru_cache(256)
def _record(*job: Hashable) -> list[bool]:
    return []
