import jax.numpy as jnp
import numpy as np

from jaxsample._core.numerics.moments import RunningMoments


def test_a_small_variance_far_from_zero():
    blocks = np.random.default_rng(0).normal(1e4, 0.01, (8, 50_000)).astype("f")
    moments = RunningMoments.empty((), np.dtype("f"))
    for block in blocks:
        moments = moments.merged(RunningMoments.of(jnp.asarray(block)))
    np.testing.assert_allclose(moments.sd**2, blocks.var(dtype=float), rtol=1e-4)
    np.testing.assert_allclose(moments.sd**2, 1e-4, rtol=0.01)
