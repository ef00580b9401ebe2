import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest

import jaxsample as js
from jaxsample.mcmc import HMC, Gibbs, ParallelTempering, RandomWalk
from tests.helpers import KEY, standard_normal


def positive():
    numpyro.sample("x", dist.Exponential())


@pytest.mark.parametrize("problem", [js.mcmc.doubtful, js.mcmc.invalid])
def test_under_jit_only_an_invalid_check_blanks_the_draws(problem):
    class Wary(RandomWalk):
        def check(self, state):
            return (problem(True, "It has {count} chains.", count=len(state.log_density)),)

    sizes = {"num_chains": 4, "num_warmup": 0, "num_draws": 8}
    run = jax.jit(lambda key: js.mcmc.sample(key, standard_normal, 0.0, kernel=Wary(1.0), **sizes))
    result = run(KEY)
    assert "It has 4 chains." in result.problems
    assert np.isnan(result.draws).all() == (problem is js.mcmc.invalid)


def test_a_nested_kernel_learns_the_constraints_or_is_refused():
    class Constrained(RandomWalk):
        def with_constraints(self, target):
            raise LookupError(float(target.constrain({"x": 0.0})["x"]))

    target = js.from_numpyro(positive)
    with pytest.raises(LookupError, match=r"1\.0"):
        js.mcmc.sample(KEY, target, kernel=ParallelTempering(kernel=Constrained()))
    with pytest.raises(LookupError, match=r"1\.0"):
        js.smc.temper(KEY, {"x": dist.Exponential()}, lambda x: -x["x"], kernel=Constrained())
    with pytest.raises(ValueError, match="with_constraints"):
        Gibbs({"x": Constrained()})


@pytest.mark.parametrize("reference", [None, {"x": dist.HalfNormal()}])
def test_tempering_starts_a_loop_of_ones_own_in_unconstrained_space(reference):
    kernel = ParallelTempering(reference, RandomWalk(1.0), num_rungs=3)
    free = np.array([-1.0, 0.5], np.float32)
    state = kernel.init(js.from_numpyro(positive), {"x": jnp.asarray(free)})
    np.testing.assert_allclose(state.log_density, free - np.exp(free), rtol=1e-5)


def test_gibbs_can_be_copied_with_a_change():
    def draw(key, position):
        return jax.random.normal(key)

    updates = {"a": HMC(), "b": draw}
    changed = Gibbs(updates).replace(order="random")
    assert (changed.order, changed.blocks) == ("random", ("a", "b"))
    assert changed.updates[1].own.func is draw
    assert changed.replace(updates={"c": draw}).blocks == ("c",)


def test_hmc_in_a_loop_of_ones_own_sees_a_changed_global():
    centre, positions = [0.0], jnp.ones((2, 4))
    target = jax.tree_util.Partial(lambda n, x: -jnp.sum((x[:n] - centre[0]) ** 2), 2)
    js.mcmc.HMC().init(target, positions)
    centre[0] = 5.0
    assert js.mcmc.HMC().init(target, positions).log_density.tolist() == [-32] * 4
