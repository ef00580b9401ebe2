import chex
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from jax.flatten_util import ravel_pytree
from numpyro.contrib.control_flow import scan

import jaxsample as js


def every_kind(reverse):
    scale = numpyro.sample("scale", dist.Exponential(1.0))
    outer = numpyro.sample("outer", dist.Normal(1.0, scale).expand([2]).to_event(1))
    with numpyro.plate("rows", 3, dim=-2), numpyro.plate("columns", 2):
        inner = numpyro.sample("inner", dist.StudentT(3.0, outer, 2 * scale))
    rate = numpyro.sample("rate", dist.LogNormal(inner[0], scale))
    numpyro.sample("edge", dist.Laplace(0.0, rate), sample_shape=(2,))
    numpyro.sample("peak", dist.Gumbel(outer[0], scale))

    def step(last, y):
        now = numpyro.sample("path", dist.Normal(last / 2, scale))
        numpyro.sample("y", dist.Cauchy(now, 1.0), obs=y)
        return now, None

    scan(step, outer, jnp.arange(6.0).reshape(3, 2), reverse=reverse)


@pytest.mark.filterwarnings("ignore:scan")
@pytest.mark.parametrize("reverse", [False, True])
def test_any_stand_ins_give_the_same_posterior(reverse):
    rng, written = np.random.default_rng(0), js.from_numpyro(every_kind, reverse)
    assert set(written.rescaled.stand_ins) == set(written.centre) - {"scale"}

    def arbitrary(like):
        return rng.uniform(0.2, 1.5, like.shape).astype("f")

    stand_ins = {
        name: jax.tree.map(arbitrary, own).replace(nudge=own.nudge)
        for name, own in written.rescaled.stand_ins.items()
    }
    rescaled, position = written.rescaled.with_stand_ins(stand_ins), written.centre
    flat, unravel = ravel_pytree(position := jax.tree.map(arbitrary, position))

    def as_written(flat):
        values = rescaled.to_values(unravel(flat))
        return ravel_pytree(written.source.unconstrain(written, values, "values"))[0]

    @jax.jit
    def both_ways():
        log_det = jnp.linalg.slogdet(jax.jacfwd(as_written)(flat))[1]
        frames = rescaled.rescaling.frames(position)
        framed = position | {name: own.position(frames[name]) for name, own in stand_ins.items()}
        return written(unravel(as_written(flat))) + log_det, framed

    expected, framed = both_ways()
    np.testing.assert_allclose(jax.jit(rescaled.log_density)(position), expected, rtol=1e-5)
    chex.assert_trees_all_close(framed, position, atol=1e-4)


def test_only_sites_with_a_sampled_scale_and_their_own_density_are_rescaled():
    class Skewed(dist.Normal):
        def log_prob(self, value):
            return super().log_prob(value) + jax.nn.log_sigmoid(value)

    def model():
        scale = numpyro.sample("scale", dist.Exponential(1.0))
        numpyro.sample("plain", dist.Normal(0.0, scale))
        numpyro.sample("fixed", dist.Normal(scale, jnp.exp(jnp.ones(2))))
        numpyro.sample("skewed", Skewed(0.0, scale))
        with numpyro.handlers.scale(scale=0.5):
            numpyro.sample("tempered", dist.Normal(0.0, scale))
        with numpyro.handlers.mask(mask=np.array([True, False])):
            numpyro.sample("masked", dist.Normal(0.0, scale).expand([2]))
        with numpyro.handlers.scope(prefix="scoped"):
            numpyro.sample("x", dist.Normal(0.0, scale))
        with numpyro.handlers.block(hide_fn=lambda site: site["name"] != "blocked"):
            numpyro.sample("blocked", dist.Normal(0.0, scale))
        numpyro.sample("empty", dist.Normal(0.0, scale).expand([0]).to_event(1))

    assert set(js.from_numpyro(model).rescaled.stand_ins) == {"plain", "scoped/x"}


def test_a_negative_scale_stays_impossible():
    def model():
        numpyro.sample("x", dist.Normal(0.0, numpyro.sample("scale", dist.Normal())))

    rescaled = js.from_numpyro(model).rescaled
    np.testing.assert_allclose(rescaled({"scale": 0.5, "x": 0.5}), -0.625 - np.log(np.pi), 1e-5)
    assert rescaled({"scale": -0.5, "x": 0.5}) == -np.inf
