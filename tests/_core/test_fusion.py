import jax
import jax.numpy as jnp
import numpy as np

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
