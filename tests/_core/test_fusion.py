import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxsample._core.xla.fusion import materialize


def test_storing_changes_no_value_or_derivative():
    def cube(x):
        square, count, _ = materialize((x**2, jnp.int32(3), jax.random.key(0)))
        return count * square * x

    x = np.float32([0.5, -2])
    for function, exact in (
        (cube, 3 * x**3),
        (jax.grad(cube), 9 * x**2),
        (jax.hessian(cube), 18 * x),
    ):
        np.testing.assert_allclose(jax.jit(jax.vmap(function))(x), exact)


@pytest.mark.parametrize("is_slope", [False, True])
@pytest.mark.cpu_only
def test_materialized_values_are_not_computed_again_for_each_reader(is_slope):
    def multiplies_for_each_reader(store):
        def table(x, y):
            return store(x * x + x)[:, None] - y

        def slope(x, y):
            return jax.jvp(lambda x: table(x, y), (x,), (x,))[1]

        lowered = jax.jit(slope if is_slope else table).lower(jnp.ones(5), jnp.ones((5, 7)))
        # Each fused loop is a paragraph.
        loops = lowered.compile().as_text().split("\n\n")
        return any("multiply(" in loop and "f32[5,7]" in loop for loop in loops)

    assert multiplies_for_each_reader(lambda values: values)
    assert not multiplies_for_each_reader(materialize)
