import jax
import numpy as np
import pytest

from jaxsample._core.xla.running_sum import running_sum


@pytest.mark.parametrize("shape", [(0, 5), (1, 1), (1, 8), (3, 1003)])
def test_it_equals_a_cumsum_that_wraps_around(shape):
    rows = np.random.default_rng(0).integers(0, 2**32, shape, np.uint32)
    sums = jax.jit(jax.vmap(running_sum))(rows)
    np.testing.assert_array_equal(sums, rows.cumsum(1, np.uint32), strict=True)
