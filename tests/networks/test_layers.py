"""Layers are found in any JAX model, and their Kronecker blocks are right."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree
from numpy.testing import assert_allclose

import dualflat as dfl
from dualflat.networks.network import Network
from dualflat.networks.scores import Batch
from dualflat.networks.structures import Kronecker

pytestmark = pytest.mark.jax_version

KEY = jax.random.key(0)
TOKENS = np.random.default_rng(7).integers(0, 10, (5, 3))


@pytest.fixture
def normal(rng):
    return lambda *shape: rng.normal(size=shape)


def gaussian(function):
    return lambda params, x: dfl.Normal(function(params, x), 1.0)


def blocks_of(function, params, inputs):
    """Each leaf's block. The recorded rows must rebuild its part of autodiff's own gradient."""
    model = gaussian(function)

    @eqx.filter_jit
    def errors(params, inputs):
        network = Network(model, params, inputs)
        layout, batch = Kronecker().layout(network), Batch(network, "sampled", KEY, None)
        scores = batch.scores(layout.uses, [], batch.rows)
        plain = batch.scores([], list(range(len(network.leaves))), batch.rows).gradients
        found = []
        for block in filter(lambda block: not block.gradient_leaves, layout.blocks):
            rebuilt = 0
            for use, is_transposed in block.uses:
                rows = scores.inputs[use][0, 0]
                rows = jax.nn.one_hot(rows, layout.uses[use].shape[1]) if rows.ndim == 2 else rows
                rows = jnp.pad(
                    rows, [(0, 0), (0, 0), (0, len(block.leaves) - 1)], constant_values=1
                )
                product = rows.mT @ scores.outputs[use][0, 0]
                rebuilt += product.mT if is_transposed else product
            found.append(jnp.abs(rebuilt - block.take([g[0, 0] for g in plain.values()])).max())
        return found

    assert max(errors(params, inputs), default=0) < 1e-5
    summary = dfl.block_summary(model, params, jax.tree.map(lambda a: a[0], inputs))
    return {line.split()[0]: line.split("   ")[-1].strip() for line in summary.splitlines()}


def convolve(kernel, x):
    numbers = ("NCHW", "OIHW", "NHWC")
    return jax.lax.conv_general_dilated(
        x[None], kernel, (2, 1), [(1, 0), (2, 1)], (1, 2), (2, 1), numbers
    )


def linear_layers():
    rng = np.random.default_rng(7)

    def normal(*shape):
        return rng.normal(size=shape)

    return {
        "dense, with a bias": (
            lambda p, x: p[0] @ x + p[1],
            (normal(2, 3), normal(2)),
            normal(7, 3),
        ),
        "rows that share a weight": (
            lambda p, x: x @ p[0].T + p[1],
            (normal(2, 3), normal(2)),
            normal(7, 4, 3),
        ),
        "convolution": (
            lambda p, x: convolve(p[0], x) + p[1],
            (normal(2, 3, 2, 2), normal(2)),
            normal(4, 3, 5, 4),
        ),
        "embedding": (lambda p, x: p[x], normal(10, 4), TOKENS),
        "embedding bag with padding": (
            lambda p, x: jnp.take(p, x, axis=0, mode="fill", fill_value=0).sum(0),
            normal(3, 2),
            np.array([[1, 7, 7], [7, 2, -9], [7, 7, 7]]),
        ),
        "columns, filled with a row's number": (
            lambda p, x: p.at[:, x].get(mode="fill", fill_value=1),
            normal(2, 3),
            np.array([[0, 7], [-1, 3]]),
        ),
        "clipped": (lambda p, x: jnp.take(p, x, axis=0, mode="clip"), normal(3, 2), TOKENS),
        "wrapped": (lambda p, x: jnp.take(p, x, axis=0, mode="wrap"), normal(3, 2), TOKENS),
        "bytes": (
            lambda p, x: jax.lax.dot(x, p, preferred_element_type=p.dtype) / 256,
            normal(3, 2),
            (25 * TOKENS).astype(np.uint8),
        ),
        "used twice": (lambda p, x: x @ p + x @ p, normal(3, 2), normal(7, 3)),
        "sliced": (
            lambda p, x: jnp.append(x @ p[:6].reshape(3, 2), x**2 @ (p[6:] / 3)),
            normal(9),
            normal(7, 3),
        ),
        "stacked": (
            lambda p, x: jax.lax.map(lambda q: q[2] @ q[0] + q[1], (*p, x)),
            (normal(4, 3, 2), normal(4, 2)),
            normal(7, 4, 3),
        ),
        "mapped": (lambda p, x: jax.vmap(jnp.dot)(x, p), normal(4, 3, 2), normal(7, 4, 3)),
    }


EXACT = linear_layers()


@pytest.mark.parametrize("name", EXACT)
def test_kronecker_is_exact_for_a_linear_layer_with_gaussian_noise(name):
    function, params, inputs = EXACT[name]
    flat, unravel = ravel_pytree(params)

    @jax.jit
    def both(flat):
        jacobian = jax.jacfwd(lambda t: jax.vmap(function, (None, 0))(unravel(t), inputs).ravel())(
            flat
        )
        metric = dfl.fisher(gaussian(function), unravel(flat), inputs, structure=dfl.Kronecker())
        return metric.dense(), jacobian.T @ jacobian / len(inputs)

    assert_allclose(*both(flat), atol=1e-12)


@pytest.mark.parametrize(
    "function",
    [
        lambda w, x: ((1j * x) @ w).imag,
        lambda w, x: jnp.abs(jnp.fft.fft(x) @ w),
        lambda w, x: ((1j * (x @ w)) * (1 + 2j)).real,
        lambda w, x: (x @ (w * 2j)).imag,
    ],
)
def test_complex_intermediates(function, rng):
    w, x = rng.normal(size=(3, 2)), rng.normal(size=(4, 3))
    slopes = jax.jit(jax.jacfwd(jax.vmap(function, (None, 0))))(w, x)
    metric = dfl.fisher(gaussian(function), w, x, structure=dfl.Kronecker())
    assert_allclose(metric.diagonal(), (slopes**2).sum((0, 1)).ravel() / 4)


def test_an_index_out_of_range_is_an_error_or_nan(rng):
    model, table = gaussian(lambda p, x: p[x]), rng.normal(size=(3, 2))

    def products(tokens):
        metrics = [
            dfl.fisher(model, table, tokens, structure=s) for s in (Kronecker(), dfl.Dense())
        ]
        metrics.append(dfl.curvature(model, table, tokens, np.zeros((1, 2, 2))).hessian)
        return jnp.stack([metric.mv(jnp.ones(6)) for metric in metrics])

    with pytest.raises(dfl.DomainError, match="out of range"):
        products(np.array([[0, 3]]))
    assert np.isnan(jax.jit(products)(np.array([[0, 3]]))).all()
    assert_allclose(jax.jit(products)(np.array([[0, 2]])), [[1, 1, 0, 0, 1, 1]] * 3)


def test_a_weight_that_is_used_twice_adds_up_before_it_is_squared():
    model = gaussian(lambda w, x: w * x + w * x)
    assert dfl.fisher(model, 1.0, [3.0], structure=dfl.Kronecker()).trace() == pytest.approx(36)


def test_shared_tied_and_unmatched_parameters_are_named(normal):
    def function(p, tokens):
        x = jnp.tanh(p["table"][tokens] @ p["twice"]) @ p["twice"].T * p["scale"]
        return x @ (p["normed"] / jnp.linalg.norm(p["normed"])) @ p["table"].T + p["offset"]

    params = {
        "twice": normal(4, 4),
        "table": normal(10, 4),
        "scale": normal(4),
        "normed": normal(4, 4),
    }
    assert blocks_of(function, params | {"offset": normal(10), "spare": normal(2)}, TOKENS) == {
        "twice": "Kronecker (dense, 4 by 4, used 2 times)",
        "table": "Kronecker (embedding and dense, 10 diagonal by 4, used 2 times)",
        "scale": "diagonal (a scale)",
        "normed": "diagonal (no layer matched)",
        "offset": "diagonal (a shift)",
        "spare": "diagonal (unused)",
    }


def test_layers_under_scan_and_remat(normal):
    def function(p, xs):
        @jax.checkpoint
        def layer(xs, own):
            def cell(h, x):
                return (jnp.tanh(x @ own["input"] + own["bias"] + h @ p["shared"]),) * 2

            return jax.lax.scan(cell, jnp.zeros(3), xs, reverse=True)[1], None

        return jax.lax.scan(layer, xs, p["stack"])[0]

    params = {"shared": normal(3, 3), "stack": {"input": normal(2, 3, 3), "bias": normal(2, 3)}}
    assert blocks_of(function, params, normal(4, 5, 3)) == {
        "shared": "Kronecker (dense, 3 by 3)",
        "stack.input": "Kronecker (dense, 4 by 3, 2 layers)",
        "stack.bias": "Kronecker (a bias, with its weight)",
    }


def test_a_custom_rule_is_kept(normal):
    @jax.custom_vjp
    def doubled(w, x):
        return x @ w

    doubled.defvjp(lambda w, x: (x @ w, (w, x)), lambda s, g: (2 * jnp.outer(s[1], g), s[0] @ g))
    x = normal(5, 3)
    metric = dfl.fisher(gaussian(doubled), normal(3, 2), x, structure=dfl.Kronecker())
    assert_allclose(metric.diagonal(), np.repeat(4 * (x**2).mean(0), 2))


def initialised(make, rng):
    """The parameters that `make()` builds, with NumPy's draws, as JAX's are slow to compile."""

    def drawn(leaf):
        is_array = isinstance(leaf, jax.ShapeDtypeStruct)
        return rng.normal(0, 0.4, leaf.shape).astype(leaf.dtype) if is_array else leaf

    return jax.tree.map(drawn, eqx.filter_eval_shape(make))


def check_framework(blocks):
    for name, block in blocks.items():
        expected = "diagonal (a s" if "norm" in name.lower() else "Kronecker"
        assert block.startswith(expected), name


def test_equinox(rng):
    def layers():
        return {
            "embed": eqx.nn.Embedding(10, 4, key=KEY),
            "conv": eqx.nn.Conv1d(4, 4, 2, padding="SAME", key=KEY),
            "up": eqx.nn.ConvTranspose1d(4, 4, 2, stride=2, key=KEY),
            "attend": eqx.nn.MultiheadAttention(2, 4, use_output_bias=True, key=KEY),
            "norm": eqx.nn.LayerNorm(4),
            "drop": eqx.nn.Dropout(0.2),
            "mlp": eqx.nn.MLP(4, 2, 5, 1, key=KEY),
        }

    params, keys = initialised(layers, rng), jax.random.split(KEY, 5)

    def function(p, example):
        x = p["up"](p["conv"](jax.vmap(p["embed"])(example["tokens"]).T)).T
        x = p["drop"](jax.vmap(p["norm"])(p["attend"](x, x, x)), key=example["key"])
        return jax.vmap(p["mlp"])(x)

    check_framework(blocks_of(function, params, {"tokens": TOKENS, "key": keys}))


def test_flax_linen(rng):
    class Layer(nn.Module):
        @nn.compact
        def __call__(self, x, _):
            return x + nn.Dense(4)(nn.gelu(nn.LayerNorm()(x))), None

    class Model(nn.Module):
        @nn.compact
        def __call__(self, tokens):
            embed = nn.Embed(10, 4)
            x = nn.MultiHeadDotProductAttention(2)(nn.Conv(4, (2,))(embed(tokens)))
            stack = nn.scan(
                nn.remat(Layer), variable_axes={"params": 0}, split_rngs={"params": True}, length=2
            )
            return embed.attend(stack()(x, None)[0])

    params = initialised(lambda: Model().init(KEY, TOKENS[0]), rng)
    check_framework(blocks_of(Model().apply, params, TOKENS))


def test_flax_nnx():
    nnx = pytest.importorskip("flax.nnx", exc_type=(ImportError, AttributeError))
    rngs = nnx.Rngs(0)
    graph, params = nnx.split(
        nnx.Sequential(nnx.Embed(10, 4, rngs=rngs), nnx.Linear(4, 3, rngs=rngs))
    )
    check_framework(blocks_of(lambda p, x: nnx.merge(graph, p)(x), params, TOKENS))


def test_padding_leaves_the_statistics_alone(normal):
    def function(p, x):
        return jnp.where(x["mask"][:, None], jnp.tanh(x["rows"] @ p), 0)

    weight, rows, mask = normal(3, 2), normal(4, 5, 3), np.tile(np.arange(5) < 3, (4, 1))

    @jax.jit
    def matrix(rows, mask):
        inputs = {"rows": rows, "mask": mask}
        return dfl.fisher(gaussian(function), weight, inputs, structure=dfl.Kronecker()).dense()

    assert_allclose(matrix(rows, mask), matrix(rows[:, :3], mask[:, :3]))


def test_a_bias_is_kept_apart_if_its_product_is_also_used_without_it(normal):
    blocks = blocks_of(
        lambda p, x: jnp.tanh((h := x @ p[0]) + p[1]) - h, (normal(3, 2), normal(2)), normal(5, 3)
    )
    assert blocks == {"0": "Kronecker (dense, 3 by 2)", "1": "diagonal (a shift)"}


def test_gates_that_are_joined_before_their_product(normal, rng):
    cell, inputs = nn.RNN(nn.OptimizedLSTMCell(2)), normal(4, 3, 2).astype(np.float32)
    blocks = blocks_of(cell.apply, initialised(lambda: cell.init(KEY, inputs[0]), rng), inputs)
    assert sum(block == "Kronecker (dense, 2 by 2)" for block in blocks.values()) == 8
