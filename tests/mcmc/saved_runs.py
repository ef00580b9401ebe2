"""Runs that tests save and resume.

`python -m tests.mcmc.saved_runs store` writes the committed checkpoints of a new format, and
`python -m tests.mcmc.saved_runs die FOLDER WHEN` is a run that kills itself.
"""

import os
import shutil
import signal
import sys
import warnings
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax.tree_util import Partial

import jaxsample as js
from jaxsample._core import loop
from jaxsample._core.storage import checkpoint

MEAN = np.array([1.0, -2.0], "f")
# Rubin (1981).
EFFECTS, ERRORS = np.array([[28, 8, -3, 7, -1, 1, 18, 12], [15, 10, 16, 11, 9, 11, 10, 18]], float)
STORED = Path(__file__).parent / "checkpoints"
DEATHS = {
    "warm-up": ("warmup_steps", 60),
    "saving": ("draw_steps", 100),
    "sampling": ("draw_steps", 200),
}


def shifted(mean, x):
    return -jnp.sum((x - mean) ** 2) / 2


def by_hmc(folder, seed=0, mean=MEAN, init=None, **settings):
    settings = {"num_chains": 32, "num_warmup": 160, "num_draws": 100, "thin": 3} | settings
    init = np.zeros(2) if init is None else init
    target = Partial(shifted, mean)
    return js.mcmc.sample(jax.random.key(seed), target, init, checkpoint=folder, **settings)


def by_the_other_kernels(folder, width=2.0, **settings):
    """It stores only moments. The mean of `k` is 1.25, and that of the rest is 1."""

    def log_density(x):
        return jnp.log(1.0 + x["k"] // 2) - sum((x[name] - 1) ** 2 for name in "abc") / 2

    updates = {
        "a": js.mcmc.RandomWalk(),
        "b": js.mcmc.MetropolisHastings(lambda key, x: x + width * jax.random.normal(key)),
        "c": js.mcmc.Stretch(),
        "k": js.mcmc.Enumeration(3),
    }
    reference = dict.fromkeys("abc", dist.Normal(0.0, 3.0)) | {"k": dist.DiscreteUniform(0, 2)}
    return js.mcmc.sample(
        jax.random.key(0),
        log_density,
        {"a": 0.0, "b": 0.0, "c": 0.0, "k": 0},
        kernel=js.mcmc.ParallelTempering(reference, js.mcmc.Gibbs(updates), 3),
        num_chains=8,
        num_warmup=500,
        store="moments",
        checkpoint=folder,
        **settings,
    )


def on_the_circle(folder, **settings):
    """Format 1 holds an angle as a number between two bounds."""
    target = dist.VonMises(0.0, 4.0)
    settings = {"num_chains": 32, "num_warmup": 160} | settings
    return js.mcmc.sample(jax.random.key(0), target, 0.0, checkpoint=folder, **settings)


def groups(y, errors):
    scale = numpyro.sample("scale", dist.LogNormal(1.0, 2.0))
    with numpyro.plate("group", len(y)):
        numpyro.sample(
            "y", dist.Normal(numpyro.sample("effect", dist.Normal(0, scale)), errors), obs=y
        )


def of_groups(folder, **settings):
    target = js.from_numpyro(groups, EFFECTS, ERRORS)
    return js.mcmc.sample(jax.random.key(0), target, checkpoint=folder, **settings)


def groups_as_a_function(y, errors, x):
    scale, effect = x["scale"], x["effect"]
    prior = dist.LogNormal(1.0, 2.0).log_prob(scale) + dist.Normal(0, scale).log_prob(effect).sum()
    return prior + dist.Normal(effect, errors).log_prob(y).sum()


def with_a_hidden_scale(folder, y=EFFECTS, errors=ERRORS, **settings):
    return js.mcmc.sample(
        jax.random.key(0),
        Partial(groups_as_a_function, y, errors),
        {"scale": 1.0, "effect": np.zeros(8)},
        constraints={"scale": dist.constraints.positive},
        checkpoint=folder,
        **settings,
    )


def die(folder, when):
    write = checkpoint.Folder.write
    counted, limit = DEATHS[when]

    def kill(*_):
        os.kill(os.getpid(), signal.SIGKILL)

    def watched(self, record, state, draws):
        if record[counted] > limit and when == "saving":
            # All the files are written by then, but not yet renamed.
            checkpoint._sync = kill
        elif record[counted] > limit:
            kill()
        write(self, record, state, draws)

    checkpoint.Folder.write, loop._MOST_GROWTH = watched, 1
    by_hmc(folder, checkpoint_seconds=0)


def store(folder):
    warnings.simplefilter("ignore", js.SamplingWarning)
    by_hmc(folder / "draws", num_draws=10)
    by_the_other_kernels(folder / "moments", num_draws=50)
    on_the_circle(folder / "circle", num_draws=10)
    of_groups(folder / "groups", num_warmup=160, num_draws=10)
    with_a_hidden_scale(folder / "hidden", num_warmup=160, num_draws=10)
    for run in folder.iterdir():
        for earlier in sorted(run.glob("save-*"))[:-1]:
            shutil.rmtree(earlier)
    for marker in folder.rglob("commit_success.txt"):
        # It names the folder in which it was written.
        marker.write_text("")


if __name__ == "__main__":
    if sys.argv[1] == "die":
        die(*sys.argv[2:])
    else:
        store(STORED / f"format-{checkpoint.FORMAT}")
