"""Calls whose arguments broadcast, for users who have told JAX to refuse that in their own code."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest

import jaxsample as js
from tests.helpers import KEY, standard_normal

G, D, R = js.gradients, js.diffusion, js.robotics
ROW, ROWS = np.float32([0.2, 0.3, 0.5]), np.float32([[0.1, 0.2, 0.7], [0.3, 0.3, 0.4]])
MASK, FACTOR = np.array([True, True, False]), np.eye(3, dtype="f")
WIDE = np.tile(ROWS, 100)
SCHEDULE = D.cosine_schedule(20)
POSTERIOR, PRIOR = dist.Normal(ROWS, ROW), dist.Normal(ROW, 1.0)
LANDMARKS = R.RangeBearing(ROWS[:, :2], range_noise=0.1, bearing_noise=0.1, max_range=9)
CONTROLLER = js.control.MPPI(
    lambda x, u, t: x + u, lambda x, u, t: x @ x, lower=-ROWS, upper=ROW, noise=ROW, num_rollouts=16
)


def per_example(z):
    return z.sum(-1)


def total(function):
    """Its gradient is traced too, as rules for derivatives run after the call has returned."""
    return lambda: jax.grad(lambda rows: function(rows).sum())(jnp.asarray(ROWS))


def model():
    shares = numpyro.sample("shares", dist.Dirichlet(ROW))
    with numpyro.plate("rows", 2):
        numpyro.sample("y", dist.MultivariateNormal(shares, FACTOR), obs=ROWS)


CALLS = {
    "integers": lambda: js.random.integers(KEY, np.arange(3), 9, (2, 3)),
    "bernoulli": lambda: js.random.bernoulli(KEY, ROW, (2, 3)),
    "exponential": lambda: js.direct.exponential(KEY, ROW, (2, 3)),
    "cauchy": lambda: js.direct.cauchy(KEY, ROWS, ROW, (4, 2, 3)),
    "truncated_normal": total(lambda x: js.direct.truncated_normal(KEY, ROW, x + 1, scale=ROW)),
    "multivariate_normal": lambda: js.direct.multivariate_normal(KEY, ROWS, FACTOR, (4, 2)),
    "categorical": lambda: js.direct.categorical(KEY, ROWS, (4, 2)),
    "resample": lambda: js.weights.resample(KEY, ROWS),
    "integrate": lambda: js.estimate.integrate(KEY, jnp.sin, 0, ROW, 100),
    "importance": lambda: js.estimate.importance(
        KEY, jnp.sin, standard_normal, js.estimate.defensive(*[PRIOR.to_event(1)] * 2), 100
    ),
    "off_policy": lambda: js.estimate.off_policy(*[-np.ones((4, 3))] * 3, lengths=[2, 3] * 2),
    "ppo_objective": lambda: js.estimate.ppo_objective(ROWS, -ROWS, -ROWS, lengths=[2, 3]),
    "summary": lambda: js.diagnostics.summary(np.tile(ROWS, (4, 8, 1))),
    "decoding": total(lambda x: js.decoding.filter_logits(x, bias=ROW, allowed=MASK, top_p=0.9)),
    "mapped decoding": lambda: jax.vmap(lambda key: js.decoding.sample(key, WIDE, top_p=0.9))(
        jax.random.split(KEY)
    ),
    "gaussian": total(lambda x: G.gaussian(KEY, ROW, x, num_samples=4)),
    "multivariate_gaussian": total(lambda x: G.multivariate_gaussian(KEY, x, FACTOR)),
    "gumbel_softmax": total(lambda x: G.gumbel_softmax(KEY, x, 0.5, mask=MASK, num_samples=4)),
    "reinmax": total(lambda x: G.reinmax(KEY, x, ROWS[:, :1], mask=MASK, num_samples=4)),
    "gumbel_rao": total(lambda x: G.gumbel_rao(KEY, x, ROWS[:, :1], num_samples=4)),
    "relaxed_bernoulli": total(lambda x: G.relaxed_bernoulli(KEY, x, ROW, num_samples=4)),
    "gaussian_kl": total(lambda x: G.gaussian_kl(x, ROW, ROW, ROW)),
    "categorical_kl": total(lambda x: G.categorical_kl(x, ROW, mask=MASK)),
    "elbo": lambda: G.elbo(KEY, per_example, POSTERIOR, PRIOR),
    "one-hot elbo": total(
        lambda x: G.elbo(KEY, per_example, G.OneHot(x), G.OneHot(ROW), G.Enumerate())
    ),
    "bound": lambda: G.importance_weighted_bound(KEY, per_example, POSTERIOR, PRIOR, num_samples=3),
    "OneHot": lambda: G.OneHot(ROW).log_prob(FACTOR),
    "add_noise": lambda: D.add_noise(KEY, ROWS, [3, 5], schedule=SCHEDULE),
    "loss": lambda: D.loss(
        KEY, lambda x, t, c: x + c, ROWS, schedule=SCHEDULE, condition=ROWS, null_condition=ROW
    ),
    "guided": lambda: D.sample(
        KEY,
        lambda x, t, c: x + c,
        3,
        2,
        schedule=SCHEDULE,
        condition=ROWS,
        null_condition=ROW,
        guidance=ROW[:2],
        clip=(-1, 1),
    ),
    "simulate": lambda: js.control.simulate(KEY, CONTROLLER, ROW, ROWS / 9, 2),
    "minimize": lambda: js.control.minimize(KEY, jnp.sum, ROW, lower=0, upper=1 + ROW, noise=ROW),
    "propagate": lambda: R.propagate(KEY, R.OdometryMotion([0.1] * 4), ROWS, ROWS),
    "odometry_controls": lambda: R.odometry_controls(ROWS),
    "ellipse": lambda: R.pose_moments(ROWS).ellipse(),
    "landmarks": lambda: LANDMARKS.log_likelihood(jnp.array([[0, 1.0, 0]] * 2), jnp.asarray(ROW)),
    "localize": lambda: R.localize(
        KEY,
        R.OdometryMotion([0.1] * 4),
        LANDMARKS,
        ROWS,
        np.ones((2, 1, 3)),
        start=ROW,
        start_sd=ROW,
        num_particles=20,
    ),
    "from_numpyro": lambda: js.mcmc.sample(KEY, js.from_numpyro(model), num_draws=20),
    "constraints": lambda: js.mcmc.sample(
        KEY, standard_normal, ROWS, constraints=dist.constraints.simplex, num_draws=20
    ),
    "temper": lambda: js.smc.temper(KEY, POSTERIOR.to_event(2), standard_normal, num_particles=40),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_call_broadcasts_although_jax_is_told_to_refuse(name):
    with jax.numpy_rank_promotion("raise"):
        jax.make_jaxpr(lambda: jax.tree.leaves(CALLS[name]()) and None)()


def test_the_users_own_function_is_still_held_to_it():
    with jax.numpy_rank_promotion("raise"), pytest.raises(ValueError, match="rank_promotion"):
        js.mcmc.sample(KEY, lambda x: standard_normal(x - x[:, None]), ROW)
