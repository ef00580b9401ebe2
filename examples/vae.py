"""Train a variational autoencoder with Gaussian or categorical latents.

python examples/vae.py [IMAGES] [--latent categorical] [--estimator gumbel-rao]

IMAGES is a .npy or .npz file, or a folder of pictures; without it, random strokes are drawn. Pixels
are cut at half brightness. It prints held-out bounds on the log likelihood, and saves a picture.
"""

import argparse
import functools
import time
from pathlib import Path
from typing import Any

import images
import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import optax
from matplotlib.figure import Figure
from networks import Layers, descend, forward, new_layers
from tqdm.auto import tqdm

import jaxsample as js

BATCH, HIDDEN, MOST_HELD_OUT, NUM_SHOWN = 100, 256, 1000, 12
LEARNING_RATE, WEIGHT_DECAY, FADED_PIXELS = 4e-3, 0.1, 0.2
# For each name: the estimator at a temperature, and the first and last temperatures.
ESTIMATORS = {
    "reinmax": (js.gradients.ReinMax, 1.3, 1.0),
    "gumbel-softmax": (js.gradients.GumbelSoftmax, 1.0, 0.3),
    "straight-through": (functools.partial(js.gradients.GumbelSoftmax, hard=True), 2.0, 1.0),
    "gumbel-rao": (js.gradients.GumbelRao, 1.0, 0.5),
    "score-function": (lambda _: js.gradients.ScoreFunction(), 1.0, 1.0),
}
Networks = dict[str, Layers]


class GaussianLatent:
    size, num_parameters = 20, 40

    def posterior(self, encoded: jax.Array) -> dist.Normal:
        mean, log_variance = jnp.split(encoded, 2, -1)
        return dist.Normal(mean, jnp.exp(log_variance / 2))

    def prior(self) -> dist.Normal:
        return dist.Normal(jnp.zeros(self.size))


class CategoricalLatent:
    shape = (32, 4)
    size = num_parameters = shape[0] * shape[1]

    def posterior(self, encoded: jax.Array) -> js.gradients.OneHot:
        return js.gradients.OneHot(encoded.reshape(-1, *self.shape))

    def prior(self) -> js.gradients.OneHot:
        return js.gradients.OneHot(jnp.zeros(self.shape))


Latent = GaussianLatent | CategoricalLatent


def pixel_logits(x: jax.Array) -> jax.Array:
    """Each pixel on its own, with one made-up image of each colour."""
    return jnp.log((x.sum(0) + 1) / (len(x) - x.sum(0) + 1))


def new_networks(key: jax.Array, latent: Latent, x: jax.Array) -> Networks:
    encoder_key, decoder_key = jax.random.split(key)
    *decoder, (weights, _) = new_layers(decoder_key, latent.size, HIDDEN, HIDDEN, x.shape[1])
    return {
        "encoder": new_layers(encoder_key, x.shape[1], HIDDEN, latent.num_parameters),
        "decoder": [*decoder, (weights, pixel_logits(x))],
    }


def encode(networks: Networks, latent: Latent, x: jax.Array) -> Any:
    return latent.posterior(forward(networks["encoder"], x))


def decode(networks: Networks, z: jax.Array) -> jax.Array:
    return forward(networks["decoder"], z.reshape(len(z), -1))


def log_bernoulli(x: jax.Array, logits: jax.Array) -> jax.Array:
    return (x * logits - jax.nn.softplus(logits)).sum(-1)


def log_likelihood(networks: Networks, x: jax.Array, z: jax.Array) -> jax.Array:
    return log_bernoulli(x, decode(networks, z))


def train(key: jax.Array, latent: Latent, x: jax.Array, options: argparse.Namespace) -> Networks:
    size = min(BATCH, len(x))
    num_steps = options.epochs * (len(x) // size)
    rate = optax.warmup_cosine_decay_schedule(0, LEARNING_RATE, num_steps // 20, num_steps)
    optimiser = optax.adamw(rate, weight_decay=WEIGHT_DECAY)
    estimator_at, *temperatures = ESTIMATORS[options.estimator or "reinmax"]

    @jax.jit
    def run_epoch(key: jax.Array, state: tuple, x: jax.Array, temperature: float) -> tuple:
        estimator = estimator_at(temperature) if isinstance(latent, CategoricalLatent) else None

        def loss(networks: Networks, key: jax.Array, x: jax.Array) -> jax.Array:
            fade_key, draw_key = js.random.split(key)
            # Hiding pixels from the encoder keeps it from learning the images by heart.
            faded = (
                x * js.random.bernoulli(fade_key, 1 - FADED_PIXELS, x.shape) / (1 - FADED_PIXELS)
            )
            posterior, fit = (
                encode(networks, latent, faded),
                functools.partial(log_likelihood, networks, x),
            )
            return -js.gradients.elbo(draw_key, fit, posterior, latent.prior(), estimator).mean()

        order_key, step_key = js.random.split(key)
        order = jax.random.permutation(order_key, len(x))[: len(x) // size * size]
        return descend(step_key, loss, optimiser, state, x[order.reshape(-1, size)])

    first_key, *keys = jax.random.split(key, options.epochs + 1)
    networks = new_networks(first_key, latent, x)
    state = networks, optimiser.init(networks)
    schedule = np.geomspace(*options.temperatures or temperatures, options.epochs).tolist()
    with tqdm(keys, "Training", unit="epoch") as bar:
        for key, temperature in zip(bar, schedule, strict=True):
            state, loss = run_epoch(key, state, x, temperature)
            if not np.isfinite(loss):
                raise ValueError("Training diverged: the loss is not finite.")
            bar.set_postfix(elbo=f"{-loss:.1f}", refresh=False)
    return state[0]


def report(key: jax.Array, networks: Networks, latent: Latent, x: jax.Array, count: int) -> None:
    """No estimator is named, so categorical latents are drawn exactly."""
    model = (
        functools.partial(log_likelihood, networks, x),
        encode(networks, latent, x),
        latent.prior(),
    )
    elbo_key, bound_key = jax.random.split(key)
    show("ELBO", js.gradients.elbo(elbo_key, *model, num_samples=10))
    bound = js.gradients.importance_weighted_bound(bound_key, *model, num_samples=count)
    show(f"Importance-weighted bound, {count} samples", bound)


def show(name: str, nats: jax.Array) -> None:
    print(f"{name}: {nats.mean():.1f} +- {nats.std(ddof=1) / len(nats) ** 0.5:.1f} nats")


def draw(key: jax.Array, networks: Networks, latent: Latent, shown: np.ndarray) -> Figure:
    x = jnp.asarray(shown.reshape(len(shown), -1), float)
    own_key, *prior_keys = jax.random.split(key, len(x) + 1)
    rows = {
        "held out": x,
        "rebuilt": jax.nn.sigmoid(decode(networks, encode(networks, latent, x).sample(own_key))),
        "sampled": jax.nn.sigmoid(
            decode(networks, jnp.stack([latent.prior().sample(k) for k in prior_keys]))
        ),
    }
    figure = Figure(figsize=(len(x), 3.4), layout="constrained")
    for axes, (name, row) in zip(figure.subplots(3), rows.items(), strict=True):
        axes.imshow(np.hstack(np.reshape(row, shown.shape)), cmap="gray", vmin=0, vmax=1)
        axes.set(xticks=[], yticks=[], ylabel=name)
    return figure


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("images", nargs="?", type=Path, help=".npy, .npz, or a folder of pictures")
    parser.add_argument("--latent", choices=("gaussian", "categorical"), default="gaussian")
    parser.add_argument("--estimator", choices=ESTIMATORS, help="for categorical; default reinmax")
    parser.add_argument("--temperatures", type=float, nargs=2, metavar=("FIRST", "LAST"))
    parser.add_argument("--epochs", type=int, default=60)
    parser.add_argument("--samples", type=int, default=200, help="for the held-out bound")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--picture", type=Path, default="vae.png")
    options = parser.parse_args()
    if options.latent == "gaussian" and (options.estimator or options.temperatures):
        parser.error("--estimator and --temperatures need --latent categorical")
    if not all(
        0 < n < np.inf for n in (options.epochs, options.samples, *(options.temperatures or ()))
    ):
        parser.error("--epochs, --samples and --temperatures must be above 0")
    if not options.picture.parent.is_dir() or options.picture.suffix not in (
        ".png",
        ".pdf",
        ".svg",
    ):
        parser.error("--picture must be a .png, .pdf or .svg file in a folder that exists")
    return options


def main() -> None:
    options = parse_options()
    order_key, train_key, report_key, draw_key = jax.random.split(jax.random.key(options.seed), 4)
    latent = GaussianLatent() if options.latent == "gaussian" else CategoricalLatent()
    try:
        pictures = images.strokes(5000) if options.images is None else images.load(options.images)
        if len(pictures) < 10:
            raise ValueError(f"At least 10 images are needed; there are {len(pictures)}.")
        pictures = pictures[np.asarray(jax.random.permutation(order_key, len(pictures)))]
        x = jnp.asarray(pictures.reshape(len(pictures), -1), float)
        held_out, seen = jnp.split(x, [min(MOST_HELD_OUT, len(x) // 5)])
        began = time.perf_counter()
        networks = train(train_key, latent, seen, options)
    except ValueError as error:
        raise SystemExit(str(error)) from None
    print(
        f"Trained on {len(seen):,} images in {time.perf_counter() - began:.0f} s. "
        f"Log likelihood of the {len(held_out):,} held out, per image:"
    )
    show("Independent pixels", log_bernoulli(held_out, pixel_logits(seen)))
    report(report_key, networks, latent, held_out, options.samples)
    shown = pictures[: min(NUM_SHOWN, len(held_out))]
    draw(draw_key, networks, latent, shown).savefig(options.picture)
    print(f"Saved {options.picture}")


if __name__ == "__main__":
    main()
