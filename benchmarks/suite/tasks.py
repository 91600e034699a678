"""The tasks in `TUNING` chose the optimizers' constants, and those in `HELD_OUT` chose none."""

from functools import cache, partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.suite import data, layers, moving, pretrained, sparse_data
from benchmarks.suite.task import (
    LOSSES,
    Task,
    labels,
    numbers,
    pixels,
    predicting,
    shifted,
    supervised,
)


def gpt(is_tied, batch_size, steps):
    rows = data.passages(b" ".join(data.plays()), 16)
    return supervised(layers.GPT(is_tied), labels, rows, batch_size, steps)


def classifier(net, steps, side=14):
    return supervised(net, labels, data.digits(side), 32, steps)._replace(augment=shifted)


def autoencoder(images, widths, activation):
    x = images.reshape(len(images), -1)
    net = layers.MLP((*widths, *widths[-2::-1], x.shape[1]), activation)

    def augment(key, x, _):
        return (shifted(key, x.reshape(-1, *images.shape[1:]), None)[0].reshape(x.shape),) * 2

    return supervised(net, pixels, (x, x), 256, 2000)._replace(augment=augment)


def denoiser():
    def noisy(key, x, y):
        return x + 0.1 * jax.random.normal(key, x.shape), y

    return supervised(layers.Denoiser(), numbers, (data.patches(8),) * 2, 16, 1500)._replace(
        augment=noisy
    )


def factorisation():
    rows = data.ratings()
    return supervised(layers.Factorisation(*rows[0].max(0) + 1), numbers, rows, 512, 1000)


def tabular():
    x, y = data.diamonds()
    return supervised(layers.MLP((64, 64, 1)), numbers, (x, y[:, None]), 128, 4000)


def physics():
    """Poisson's equation on a square, at new points in each step."""
    net, points = layers.MLP((32, 32, 1), jnp.tanh), np.zeros((2000, 2), "f4")

    def residuals(params, x):
        def u(x):
            return 16 * net.apply(params, 2 * x - 1)[:, 0] * jnp.prod(x * (1 - x), -1)

        def second(axis):
            along = jnp.zeros_like(x).at[:, axis].set(1)
            return jax.jvp(lambda x: jax.jvp(u, (x,), (along,))[1], (x,), (along,))[1]

        return second(0) + second(1) + 20 * jnp.prod(jnp.sin(2 * jnp.pi * x), -1)

    task = predicting(
        lambda key: net.init(key, points), residuals, numbers, (points, points[:, 0]), 128, 3000
    )
    return task._replace(augment=lambda key, x, y: (jax.random.uniform(key, x.shape), y))


def vae():
    net, x = layers.VAE(), data.digits()[0].reshape(-1, 196)

    def loss(params, x, noise):
        logits, divergence = net.apply(params, x, noise)
        return LOSSES[pixels](logits, x) + divergence.mean()

    task = Task(lambda key: net.init(key, x[:1], x[:1, :8]), loss, (x, x[:, :8]), 64, 3000)
    return task._replace(augment=lambda key, x, y: (x, jax.random.normal(key, y.shape)))


def contrastive():
    """The top and the bottom of a digit must find each other within the batch."""
    net, images = layers.MLP((128, 128, 32)), data.digits()[0]

    def loss(params, top, bottom):
        a, b = (net.apply(own, half) for own, half in zip(params, (top, bottom), strict=True))
        a, b = (z / jnp.sqrt(jnp.sum(z**2, -1, keepdims=True) + 1e-6) for z in (a, b))
        return LOSSES[labels](10 * a @ b.T, jnp.arange(len(a)))

    def init(key):
        return [net.init(own, images[:1, :7]) for own in jax.random.split(key)]

    def halves(key, images, _):
        return jnp.split(shifted(key, images, None)[0], 2, axis=1)

    return Task(init, loss, (images, images), 128, 1000, augment=halves)


def neural_field():
    """A photograph as a function of the position, by a network of sines."""
    return supervised(layers.Siren(), numbers, data.pixels_by_position(), 256, 1500)._replace(
        first_rate=0.002
    )


def flow_matching():
    """The velocity from noise to a digit, at a random time on the straight way between them."""
    x = 2 * data.digits()[0].reshape(-1, 196) - 1
    inputs = np.c_[x, x[:, :1]]

    def on_the_way(key, _, images):
        noise, time = (
            jax.random.normal(key, images.shape),
            jax.random.uniform(jax.random.fold_in(key, 1), (len(images), 1)),
        )
        return jnp.c_[time * images + (1 - time) * noise, time], images - noise

    task = supervised(layers.MLP((256, 256, 196), nn.silu), numbers, (inputs, x), 64, 1500)
    return task._replace(augment=on_the_way, first_rate=0.002)


@cache
def trained(name):
    """A task's parameters after a run of AdamW."""
    from benchmarks.suite.training import Trainer

    return Trainer(TASKS[name](), "AdamW").run(6e-3, seed=100).params


def tuned_gpt(is_low_rank):
    """From the plays to Python's manual, with few enough rows that it is easy to overfit."""
    net, base = layers.GPT(True), trained("gpt_tied_8")
    rows = tuple(a[:2500] for a in data.passages(data.python_manual(), 16))
    if not is_low_rank:
        return predicting(lambda _: base, net.apply, labels, rows, 16, 300)
    leaves, structure = jax.tree.flatten_with_path(base)
    adapted = [i for i, (path, _) in enumerate(leaves) if path[-1].key == "kernel"]

    def init(key):
        def pair(i, rows, columns):
            return jax.random.normal(jax.random.fold_in(key, i), (rows, 4)) / rows**0.5, jnp.zeros(
                (4, columns)
            )

        return {i: pair(i, *leaves[i][1].shape) for i in adapted}

    def apply(pairs, x):
        merged = [
            a + pairs[i][0] @ pairs[i][1] if i in pairs else a for i, (_, a) in enumerate(leaves)
        ]
        return net.apply(jax.tree.unflatten(structure, merged), x)

    return predicting(init, apply, labels, rows, 16, 600)


def tuned_resnet():
    """From upright digits to 500 that are transposed."""
    images, y = (a[:1500] for a in data.digits())
    task = supervised(layers.ResNet(GROUPS), labels, (images.swapaxes(1, 2), y), 32, 150)
    base = trained("resnet_group_norm")
    return task._replace(init=lambda _: base, augment=shifted)


def tuned_encoder():
    init, apply, rows = pretrained.load()
    return predicting(init, apply, labels, rows, 16, 60)._replace(readings=1, first_rate=5e-4)


GROUPS = partial(nn.GroupNorm, 4)
TUNING = {
    "gpt_tied_8": lambda: gpt(True, 8, 3000),
    "gpt_untied_64": lambda: gpt(False, 64, 600),
    "resnet_batch_norm": lambda: classifier(layers.ResNet(layers.BatchNorm), 600),
    "autoencoder_tanh": lambda: autoencoder(data.digits()[0], (96, 48, 10), jnp.tanh),
    "factorisation": factorisation,
    "tabular": tabular,
    "physics": physics,
    "contrastive": contrastive,
    "tuned_gpt": lambda: tuned_gpt(False),
    "tuned_encoder": tuned_encoder,
    "gpt_untied_8": lambda: gpt(False, 8, 3000),
    "gpt_tied_64": lambda: gpt(True, 64, 600),
    "vision_transformer": lambda: classifier(layers.ViT(), 800, side=28),
    "resnet_group_norm": lambda: classifier(layers.ResNet(GROUPS), 600),
    "depthwise": lambda: classifier(layers.Depthwise(), 800),
    "recurrent": lambda: supervised(
        layers.Recurrent(), labels, data.passages(b" ".join(data.plays()), 16), 16, 2000
    ),
    "denoiser": denoiser,
    "vae": vae,
    "autoencoder_photographs": lambda: autoencoder(data.patches(12), (128, 64, 16), nn.sigmoid),
    "lora": lambda: tuned_gpt(True),
    "tuned_resnet": tuned_resnet,
    "gan_ring": moving.gan_ring,
    "policy_gradient": moving.policy_gradient,
    "few_rows": sparse_data.few_rows,
    "recommender": sparse_data.recommender,
    "neural_field": neural_field,
    "word_vectors": sparse_data.word_vectors,
}
HELD_OUT = {
    "gan_diamonds": moving.gan_diamonds,
    "temporal_difference": moving.temporal_difference,
    "flow_matching": flow_matching,
    "thirty_steps": lambda: tuned_gpt(False)._replace(steps=30, batch_size=32),
}
TASKS = TUNING | HELD_OUT
