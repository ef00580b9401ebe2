import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxsample._core.tracing.functions import trace_function
from jaxsample._core.xla.batch_last import over_last_axis, suits_plain_loops, vmap_last

TABLE = np.float32([[1, -2, 0.5], [0.3, 0.7, -1]])


@pytest.mark.parametrize(
    "function",
    [
        lambda x, t: jax.nn.softmax((x - TABLE) * t, 1).sum(0) + (x * TABLE).min((0, 1)),
        lambda x, t: jax.grad(lambda x: jax.nn.logsumexp(TABLE @ x))(x),
        lambda x, t: jnp.where(x > t, jnp.clip(x, -1, 1), jax.nn.relu(x[::-1])) + x.argmax(),
        lambda x, t: jnp.outer(x, np.arange(20)).sum(1) + jnp.linalg.solve(np.eye(3) * t, x),
        lambda x, t: jax.lax.fori_loop(0, 2, lambda _, y: y * x, jnp.ones(3)),
        lambda x, t: {"fixed": t * TABLE, "none": x[:0].sum(), "count": (x > 0).sum()},
        lambda x, t: (x * TABLE).T.reshape(2, 3) + jax.lax.reshape(x * TABLE, (2, 3), (1, 0)),
        lambda x, t: jnp.roll(x * TABLE, (1, -1), (0, 1)) + jnp.roll(TABLE * t, 1, 1),
        lambda x, t: jnp.concatenate([x[2:], x[:1], x[:1]]) + jnp.concatenate([x[::2], x[1:2]]),
        lambda x, t: jnp.concatenate([x[1:], (2 * x)[:1]]) * jnp.concatenate([x[1:], x]).sum(),
    ],
)
def test_it_equals_vmap(function):
    x, t = np.random.default_rng(0).standard_normal((3, 7), "f"), np.float32(0.4)
    traced = trace_function("f", function, x[:, 0], t)
    ours = jax.jit(lambda x, t: vmap_last(traced, (True, False), x, t))(x, t)
    theirs = jax.jit(jax.vmap(function, (-1, None), -1))(x, t)
    for pair in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
        np.testing.assert_allclose(*pair, rtol=1e-5, atol=1e-5, strict=True)


@pytest.mark.slow
@pytest.mark.full_compiler
@pytest.mark.parametrize("is_inside", [True, False])
@pytest.mark.parametrize(("reduction", "length"), [("min", 3), ("min", 12), ("max", 3)])
def test_the_slope_of_an_extreme_is_not_lost_to_rounding(reduction, length, is_inside):
    rng = np.random.default_rng(0)
    data, x = rng.standard_normal(length, "f"), rng.standard_normal((length, 1000), "f")

    def extreme(x):
        return getattr(jnp.abs(data - 1.3 * x), reduction)()

    def slopes(x):
        if is_inside:
            return over_last_axis(jax.grad(extreme), x)
        return jax.grad(lambda x: over_last_axis(extreme, x).sum())(x)

    gaps = data[:, None] - 1.3 * np.float64(x)
    is_extreme = np.abs(gaps) == getattr(np.abs(gaps), reduction)(0)
    np.testing.assert_allclose(jax.jit(slopes)(x), -1.3 * np.sign(gaps) * is_extreme, rtol=1e-6)


def test_a_numpy_batch_can_be_rolled():
    x = np.arange(27, dtype="f").reshape(3, 9)
    np.testing.assert_array_equal(over_last_axis(lambda x: jnp.roll(x, 1), x), np.roll(x, 1, 0))


@pytest.mark.parametrize("has_matrices", [False, True])
def test_a_gradient_over_the_last_axis_equals_vmaps(has_matrices):
    def density(x):
        hidden = TABLE @ (jnp.outer(x["a"], x["a"]) if has_matrices else x["a"])
        return -jax.nn.softplus(hidden * x["b"]).sum()

    rng = np.random.default_rng(0)
    x = {"a": rng.standard_normal((3, 9), "f"), "b": rng.standard_normal(9, "f")}
    ours = jax.jit(lambda x: over_last_axis(jax.value_and_grad(density), x))(x)
    theirs = jax.jit(jax.vmap(jax.value_and_grad(density), -1, -1))(x)
    for pair in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
        np.testing.assert_allclose(*pair, rtol=1e-5, atol=1e-5, strict=True)
    traced = trace_function("f", density, jax.tree.map(lambda leaf: leaf[..., 0], x))
    assert suits_plain_loops([traced], 9) != has_matrices


@pytest.mark.parametrize("symbolic_zeros", [False, True])
def test_a_derivative_rule_of_the_users_own_is_kept(symbolic_zeros):
    @jax.custom_jvp
    def rounded(x, scale, count):
        return jnp.round(x) * scale, count + 1

    def straight_through(primals, slopes):
        slope = slopes[0] * primals[1]
        if symbolic_zeros:
            assert isinstance(slopes[1], jax.custom_derivatives.SymbolicZero)
        return rounded(*primals), (slope, np.zeros((), jax.dtypes.float0))

    rounded.defjvp(straight_through, symbolic_zeros)

    def total(x):
        return over_last_axis(lambda one: jnp.multiply(*rounded(one, TABLE[0], 2)), x).sum()

    x = np.random.default_rng(0).standard_normal((3, 9), "f")
    value, slopes = jax.jit(jax.value_and_grad(total))(x)
    np.testing.assert_allclose(value, 3 * (TABLE[0] @ x.round()).sum(), rtol=1e-6)
    np.testing.assert_allclose(slopes, np.broadcast_to(3 * TABLE[0, :, None], x.shape))


@pytest.mark.cpu_only
def test_the_batch_stays_last_inside_a_function_with_a_derivative_rule():
    @jax.custom_jvp
    def step(x):
        return jnp.where(x > 0, 1, x)

    step.defjvps(lambda slope, *_: slope)
    program = str(jax.make_jaxpr(lambda x: over_last_axis(step, x))(np.zeros((3, 9), "f")))
    assert "[3,9]" in program
    assert "[9,3]" not in program


def test_references_and_sharded_values_are_left_to_vmap(mesh):
    def doubled(x):
        values = jax.new_ref(x)
        values[0] = 2 * values[1]
        return values[...].sum()

    def total(x, data):
        return over_last_axis(lambda one: (one[0] * data).sum(), x)

    x, rows = np.arange(32, dtype="f").reshape(2, 16), jax.P("rows")
    np.testing.assert_allclose(jax.jit(lambda x: over_last_axis(doubled, x))(x), 3 * x[1])
    by_device = jax.shard_map(
        lambda x: total(x, TABLE), mesh=mesh, in_specs=jax.P(None, "rows"), out_specs=rows
    )
    with jax.set_mesh(mesh):
        data = jax.device_put(np.ones(6, "f"), rows)
        np.testing.assert_allclose(jax.jit(total)(x, data), 6 * x[0])
        split = jax.device_put(x, jax.P(None, "rows"))
        np.testing.assert_allclose(jax.jit(by_device)(split), TABLE.sum() * x[0], atol=1e-5)
