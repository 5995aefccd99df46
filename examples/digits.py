"""Trains an Equinox convolutional network on scikit-learn's digits, with three optimizers.

The images are those of E. Alpaydin and C. Kaynak, from the UCI Machine Learning Repository.
"""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import jaxfused

STEPS, BATCH = 500, 64


def schedule(peak: float) -> optax.Schedule:
    return optax.warmup_cosine_decay_schedule(0.0, peak, STEPS // 10, STEPS)


OPTIMIZERS = {
    "sgd": optax.chain(jaxfused.clip_by_global_norm(1.0), jaxfused.sgd(schedule(0.2), 0.9)),
    "adamw": jaxfused.adamw(schedule(0.01), weight_decay=0.01),
    # Without the layout, the four-dimensional weights would go to Adam.
    "muon": jaxfused.muon(schedule(0.02), muon_weight_dimension_numbers="equinox"),
}


def make_network(key: jax.Array) -> eqx.nn.Sequential:
    keys, relu = jax.random.split(key, 5), eqx.nn.Lambda(jax.nn.relu)
    return eqx.nn.Sequential(
        [
            eqx.nn.Conv2d(1, 16, 3, padding=1, key=keys[0]),
            relu,
            eqx.nn.Conv2d(16, 32, 3, stride=2, padding=1, key=keys[1]),
            relu,
            eqx.nn.Conv2d(32, 32, 3, padding=1, groups=2, key=keys[2]),
            relu,
            eqx.nn.Conv2d(32, 32, 2, dilation=2, key=keys[3]),
            relu,
            eqx.nn.Lambda(jnp.ravel),
            eqx.nn.Linear(32 * 2 * 2, 10, key=keys[4]),
        ]
    )


def loss(network: eqx.nn.Sequential, images: jax.Array, labels: jax.Array) -> jax.Array:
    targets = optax.smooth_labels(jax.nn.one_hot(labels, 10), 0.1)
    return optax.softmax_cross_entropy(jax.vmap(network)(images), targets).mean()


def train(tx: optax.GradientTransformation) -> float:
    """The share of held-out images that the trained network gets right."""
    digits = load_digits()
    images, test_images, labels, test_labels = train_test_split(
        np.float32(digits.images[:, None] / 4 - 1), digits.target, random_state=0
    )

    @eqx.filter_jit(donate="all")
    def train_step(network: Any, state: Any, images: jax.Array, labels: jax.Array) -> Any:
        grads = eqx.filter_grad(loss)(network, images, labels)
        updates, state = tx.update(grads, state, eqx.filter(network, eqx.is_array))
        return eqx.apply_updates(network, updates), state

    network = make_network(jax.random.key(0))
    state = tx.init(eqx.filter(network, eqx.is_array))
    for batch in np.random.default_rng(0).integers(len(images), size=(STEPS, BATCH)):
        network, state = train_step(network, state, images[batch], labels[batch])
    guesses = jax.vmap(network)(test_images).argmax(1)
    return float(np.mean(guesses == test_labels))


def main() -> None:
    for name, tx in OPTIMIZERS.items():
        print(f"{name}: {train(tx):.1%} of held-out images")


if __name__ == "__main__":
    main()
