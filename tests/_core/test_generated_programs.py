"""The interpreters and rewrites of jaxprs, against plain JAX on generated programs."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxsample._core.tracing.dependence import may_vary
from jaxsample._core.tracing.fingerprint import operations_of
from jaxsample._core.tracing.functions import trace_function
from jaxsample._core.xla.batch_last import over_last_axis, vmap_last
from jaxsample._core.xla.fast_functions import with_fast_functions, with_fast_logaddexp
from tests.programs import (
    NESTING,
    SEEDS,
    arguments,
    assert_same,
    examples,
    programs,
    run,
    values_and_slopes,
)

# The operations for which `batch_last` has rules of its own.
OWN_RULES = ("arithmetic", "choose", "broadcast", "reshape", "reduce", "roll", "rejoin")
IS_BATCHED = st.sampled_from([(True, False, True), (False, True, False), (True, True, True)])


def both_ways_to_batch(program, seed, is_batched, size):
    function = functools.partial(run, program)
    batches = arguments(seed, *[(size,) * flag for flag in is_batched])
    traced = trace_function("f", function, *arguments_of_one(batches, is_batched))
    axes = [-1 if flag else None for flag in is_batched]
    return functools.partial(vmap_last, traced, is_batched), jax.vmap(function, axes, -1), batches


def arguments_of_one(batches, is_batched):
    return [x[..., 0] if flag else x for x, flag in zip(batches, is_batched, strict=True)]


# A batch as long as an example's axis hides a mix-up from the checks of shapes.
@examples(20)
@given(programs((*OWN_RULES, "jit"), length=12), SEEDS, IS_BATCHED, st.sampled_from([3, 2, 1, 5]))
def test_the_own_rules_of_vmap_last_give_the_values_of_vmap(program, seed, is_batched, size):
    ours, theirs, batches = both_ways_to_batch(program, seed, is_batched, size)
    assert_same(jax.jit(ours)(*batches), jax.jit(theirs)(*batches))


@examples(10)
@given(programs(), SEEDS, IS_BATCHED, st.sampled_from([3, 2, 1, 5]))
def test_vmap_last_has_the_values_and_slopes_of_vmap(program, seed, is_batched, size):
    *functions, batches = both_ways_to_batch(program, seed, is_batched, size)
    assert_same(*(jax.jit(values_and_slopes, static_argnums=0)(f, *batches) for f in functions))


@examples(8)
@given(programs(), SEEDS)
def test_a_gradient_over_the_last_axis_is_that_of_vmap(program, seed):
    function = functools.partial(values_and_slopes, functools.partial(run, program))
    batches = arguments(seed, (9,), (9,))
    ours = jax.jit(functools.partial(over_last_axis, function))(*batches)
    assert_same(ours, jax.jit(jax.vmap(function, -1, -1))(*batches))


@examples(8)
@given(programs(("sines", "erf_inv", "logaddexp") * 3 + ("arithmetic", *NESTING), length=5), SEEDS)
def test_fast_functions_keep_values_and_slopes(program, seed):
    function, x = functools.partial(run, program), arguments(seed, (), ())
    swapped = with_fast_logaddexp(with_fast_functions(trace_function("f", function, *x)))
    functions = (swapped.__call__, function)
    assert_same(*(jax.jit(values_and_slopes, static_argnums=0)(f, *x) for f in functions))


@examples(20)
@given(programs(("sines", "erf_inv", "logaddexp", "jit", "scan", "cond"), length=3), SEEDS)
@pytest.mark.cpu_only
def test_no_slow_function_is_left_in_calls_loops_or_branches(program, seed):
    traced = trace_function("f", functools.partial(run, program), *arguments(seed, (), ()))
    slow = {"sin", "cos", "erf_inv", "log1p"}
    swapped = with_fast_logaddexp(with_fast_functions(traced))
    assert slow.isdisjoint(operations_of(swapped.program.jaxpr))
    assert not slow.isdisjoint(operations_of(traced.program.jaxpr))


@examples(12)
@given(
    programs(
        ("mask", "join", "reshape", "roll", "rejoin") * 2 + (*OWN_RULES, "index", *NESTING), 12
    ),
    SEEDS,
)
def test_what_is_said_not_to_vary_is_the_same_for_all_arguments(program, seed):
    points, fixed = arguments(seed, (16,), ())

    def function(x):
        mixed = jnp.stack([x, jnp.resize(fixed, x.shape)])
        return [mixed, *run(program, mixed, fixed, x)]

    masks = jax.jit(may_vary)(trace_function("f", function, points[..., 0]))
    np.testing.assert_array_equal(np.unique(masks[0][1]), [False])
    values = jax.jit(jax.vmap(function, -1, -1))(points)
    for step, (mask, value) in enumerate(zip(masks, values, strict=True)):
        assert mask.shape == value.shape[:-1]
        assert not (~mask & (np.ptp(np.asarray(value), axis=-1) > 1e-6)).any(), step
