import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.linalg
from flax.training.train_state import TrainState
from numpy.testing import assert_allclose

import dualflat as dfl
from dualflat.networks import whitened
from dualflat.preconditioning import whitening
from dualflat.preconditioning.momentum import nesterov, restarted
from dualflat.preconditioning.stacks import Stacks, as_matrix

X = np.random.default_rng(0).normal(size=(512, 6)).astype("f4")
Y = (X[:, 0] * X[:, 1] + np.random.default_rng(1).normal(0, 0.3, 512) > 0).astype(int)
NET = nn.Sequential([nn.Dense(16), nn.LayerNorm(), nn.tanh, nn.Dense(16), nn.tanh, nn.Dense(2)])
START = NET.init(jax.random.key(0), X)


def loss(params, rows=slice(None)):
    logits = NET.apply(params, jnp.asarray(X)[rows])
    return optax.softmax_cross_entropy_with_integer_labels(logits, jnp.asarray(Y)[rows]).mean()


def natural(**options):
    return dfl.natural_gradient(
        lambda p, x: dfl.Categorical(logits=NET.apply(p, x)), X[0], **options
    )


BOTH = pytest.mark.parametrize("make", [dfl.whitened_gradient, natural])


def train(optimizer, params, steps, loss=loss, factors=None):
    """The last parameters and state, and the loss of all rows after each step."""
    optimizer = optax.with_extra_args_support(optimizer)

    def step(run, batch):
        grads = jax.tree.map(
            lambda a: a * batch[1].astype(a.dtype), jax.grad(loss)(run[0], batch[0])
        )
        updates, state = optimizer.update(grads, run[1], run[0], inputs=jnp.asarray(X)[batch[0]])
        params = optax.apply_updates(run[0], updates)
        return (params, state), loss(params)

    picks = np.random.default_rng(2).integers(512, size=(steps, 64))
    factors = np.ones(steps) if factors is None else factors
    run, losses = jax.lax.scan(step, (params, optimizer.init(params)), (picks, factors))
    return *run, np.asarray(losses)


def test_the_direction_is_that_of_the_nearest_kronecker_product(rng, monkeypatch):
    monkeypatch.setattr(whitening, "FACTOR_DECAY", 0.999)
    left, right = (scipy.linalg.expm(a + a.T) for a in (rng.normal(0, 0.2, (n, n)) for n in (6, 4)))
    state = whitening.init(np, np.zeros((1, 6, 4)))
    for call in range(4000):
        state = whitening.update_bases(np, state) if whitening.are_bases_due(call) else state
        state = whitening.whiten(
            np, state, (left @ rng.normal(size=(6, 4)) @ right)[None], 1.0, 1e-9
        )[1]
    probe = rng.normal(size=(6, 4))
    found = whitening.whiten(
        np, state._replace(momentum=0 * state.momentum), probe[None], 0.0, 1e-9
    )[0][0]
    wanted = np.linalg.inv(left) @ probe @ np.linalg.inv(right)
    assert_allclose(*(a / np.linalg.norm(a) for a in (found, wanted)), atol=0.02)


def test_stacks_lose_nothing_and_find_a_kernels_outputs(rng):
    leaves = [rng.normal(size=s) for s in [(), (5,), (3, 4), (4, 3), (0, 2), (3, 3, 4, 8), (1, 5)]]
    stacks = Stacks(tuple(a.shape for a in leaves))
    stacked = stacks.stack(np, leaves, float)
    assert [a.shape for a in stacked] == [(1, 1, 1), (2, 5, 1), (2, 4, 3), (1, 32, 9)]
    jax.tree.map(np.testing.assert_array_equal, stacks.unstack(np, stacked, leaves), leaves)
    assert (as_matrix((3, 3, 16, 32)), as_matrix((32, 16, 3, 3))) == ((144, 32), (32, 144))


@BOTH
def test_it_beats_adam_and_is_then_safe_to_start_again(make):
    adam = min(train(optax.adam(rate), START, 200)[2][-1] for rate in (3e-3, 1e-2, 3e-2))
    params, state, losses = train(make(total_steps=200), START, 200)
    assert losses[-1] < adam
    assert (state.skipped, 0 < state.relative_step < 1e-3) == (0, True)
    assert train(make(), params, 50)[2].max() < 1.02 * losses[-1]


def test_it_works_in_a_train_state():
    state = TrainState.create(apply_fn=NET.apply, params=START, tx=dfl.whitened_gradient())
    step = jax.jit(lambda state: state.apply_gradients(grads=jax.grad(loss)(state.params)))
    for _ in range(80):
        state = step(state)
    assert loss(state.params) < 0.5 * loss(START)


@pytest.mark.parametrize("unit", [1e-12, 1e12])
def test_the_unit_of_the_loss_changes_nothing(unit):
    plain, scaled = (
        train(dfl.whitened_gradient(), START, 20, factors=np.full(20, a))[2] for a in (1, unit)
    )
    assert_allclose(scaled, plain, rtol=1e-3)


@BOTH
def test_bad_batches_are_counted_and_do_no_harm(make):
    factors = np.ones(200)
    factors[[0, 20, 50, 90, 120]] = 1e8, np.nan, np.inf, 1e9, 0
    _, state, losses = train(make(total_steps=200), START, 200, factors=factors)
    assert (state.skipped, state.bounded) == (2, 1)
    assert (losses[20], losses[50]) == (losses[19], losses[49])
    assert losses[-1] < 0.4 * losses[0]


@pytest.mark.parametrize(
    "make", [dfl.whitened_gradient, natural, lambda: natural(structure=dfl.Diagonal())]
)
def test_a_leaf_whose_gradient_has_vanished_stops(make):
    """The second layer's gradients fall to 0 and to almost 0, while the others go on."""
    optimizer = optax.with_extra_args_support(make())

    def step(run, is_on):
        grads = jax.grad(loss)(run[0])
        layer = grads["params"]["layers_3"]
        layer["kernel"] *= is_on
        layer["bias"] *= jnp.where(is_on, 1, np.float32(1e-9))
        updates, state = optimizer.update(grads, run[1], run[0], inputs=X[:64])
        return (optax.apply_updates(run[0], updates), state), updates["params"]

    updates = jax.lax.scan(step, (START, optimizer.init(START)), np.arange(80) < 40)[1]
    kernel, bias = (abs(updates["layers_3"][name]) for name in ("kernel", "bias"))
    assert kernel[39].max() > 1e-4
    assert not kernel[40:].any()
    assert bias[40:].max() < 1e-3 * bias[:40].max()
    assert abs(updates["layers_0"]["kernel"][-1]).max() > 1e-4


def moves_on(gradients):
    """The steps of an 8 × 8 matrix whose entries start at 1."""
    optimizer, start = dfl.whitened_gradient(total_steps=len(gradients)), jnp.ones((8, 8))
    step = lambda state, gradient: optimizer.update(gradient, state)[::-1]  # noqa: E731
    return np.asarray(jax.lax.scan(step, optimizer.init(start), gradients)[1])


def test_noise_goes_nowhere_and_a_signal_goes_far(rng):
    noise = rng.normal(size=(500, 8, 8))
    idle, led = (np.sqrt(np.mean(moves_on(noise + a).sum(0) ** 2)) for a in (0, noise[0]))
    assert idle < 3 < 10 < led


def test_steps_turn_as_soon_as_a_steady_gradient_does(rng):
    """Plain momentum would go on uphill for five steps, which makes a GAN's players circle."""
    gradient, signs = rng.normal(size=(8, 8)), np.where(np.arange(500) < 250, 1.0, -1.0)
    slopes = np.sum(moves_on(signs[:, None, None] * gradient) * gradient, (1, 2))
    assert (signs * slopes < 0).all()


def test_bouncing_across_a_valley_keeps_some_momentum_along_it():
    along, across, momentum = *np.eye(2).reshape(2, 1, 2, 1), np.zeros((1, 2, 1))
    for step in range(200):
        gradient = 0.01 * along + (-1) ** step * across
        momentum, _ = nesterov(restarted(np, momentum, gradient), gradient, 1.0)
    # A restart in each step would leave 0.001, and plain momentum has 0.01.
    assert momentum[0, 0, 0] > 0.0035


def test_steps_follow_a_gradient_that_fades(rng):
    """Steps of full length would go on along a direction that no longer matters."""
    fading = 0.8 ** np.clip(np.arange(300) - 100, 0, 50)
    steps = abs(moves_on(fading[:, None, None] * rng.normal(size=(300, 8, 8)))).max((1, 2))
    assert steps[140:180].max() < 0.02 * steps[:100].max()


def test_a_kernel_and_its_bias_share_a_multiplier():
    """Otherwise the step of a layer whose inputs are far from centred can go uphill."""
    model = lambda p, x: dfl.Normal(x @ p["w"] + p["b"], 1.0)  # noqa: E731
    x, params = X + 5, {"w": jnp.ones((6, 2), "f4"), "b": jnp.zeros(2, "f4")}
    grads = jax.grad(lambda p: -model(p, x).log_prob(X[:, :2]).mean())(params)
    step, direction = (
        own.update(grads, own.init(params), params, inputs=x)[0]
        for own in (dfl.natural_gradient(model, x[0]), dfl.scale_by_fisher(model, x[0]))
    )
    assert_allclose(step["b"] / direction["b"], np.median(step["w"] / direction["w"]), rtol=1e-2)


def test_coupled_leaves_stop_when_the_whole_gradient_has_vanished():
    optimizer = natural(structure=dfl.Dense())
    losses = train(optimizer, START, 40, factors=np.arange(40) < 30)[2]
    assert losses[28] != losses[29] == losses[39]


@pytest.mark.parametrize(
    "make",
    [
        dfl.whitened_gradient,
        natural,
        lambda: dfl.scale_by_fisher(lambda p, x: dfl.Categorical(logits=NET.apply(p, x)), X[0]),
        lambda: dfl.mirror_descent(dfl.potentials.Euclidean(), 0.1),
        lambda: dfl.trust_region(dfl.Geometry.from_potential(dfl.potentials.Euclidean()), 0.1),
        lambda: optax.adam(0.1),
    ],
)
def test_optax_may_hand_over_a_tree_without_leaves(make):
    inner = make()
    groups = optax.multi_transform({"none": inner, "all": optax.sgd(1.0)}, {"params": "all"})
    updates, _ = groups.update(START, groups.init(START), START)
    assert eqx.tree_equal(updates, jax.tree.map(jnp.negative, START))
    state = inner.init(START)
    assert eqx.tree_equal(optax.tree_utils.tree_map_params(inner, lambda a: a, state), state)


@BOTH
@pytest.mark.parametrize("rate", [3e-4, optax.warmup_cosine_decay_schedule(0, 3e-4, 50, 900)])
def test_a_learning_rate_for_adam_gives_a_warning(make, rate):
    with pytest.warns(UserWarning, match=r"is 0\.000\d+, which looks like") as said:
        make(learning_rate=rate)
    assert [warning.filename for warning in said] == [__file__]


@pytest.mark.filterwarnings("error")
def test_a_warm_up_or_a_frozen_group_gives_no_warning():
    warm_up, params = optax.linear_schedule(1e-4, 1, 5000), jnp.ones(2)
    injected = optax.inject_hyperparams(dfl.whitened_gradient)(learning_rate=warm_up)
    assert injected.update(params, injected.init(params), params)[0].all()
    dfl.whitened_gradient(learning_rate=warm_up)
    dfl.whitened_gradient(learning_rate=0.0)


@BOTH
@pytest.mark.filterwarnings("error::UserWarning")
def test_the_first_step_past_total_steps_gives_a_warning(make):
    optimizer = make(total_steps=2)
    state = optimizer.init(START)
    for _ in range(2):
        state = optimizer.update(START, state, START, inputs=X[:8])[1]
    with pytest.warns(UserWarning, match="past `total_steps=2`"):
        state = optimizer.update(START, state, START, inputs=X[:8])[1]
    optimizer.update(START, state, START, inputs=X[:8])


def test_zero_unused_empty_and_bfloat16_leaves():
    params = {"a": jnp.ones((6, 3), jnp.bfloat16), "b": jnp.zeros(3, jnp.bfloat16)}
    params |= {"unused": jnp.zeros((4, 4), jnp.bfloat16), "empty": jnp.zeros((0, 2), jnp.bfloat16)}

    def error(p, rows=slice(None)):
        return jnp.mean((jnp.asarray(X)[rows] @ p["a"] @ p["b"] - jnp.asarray(X)[rows, 0]) ** 2)

    params, state, losses = train(dfl.whitened_gradient(total_steps=300), params, 300, error)
    assert losses[-1] < 0.02
    assert not params["unused"].any()
    assert {a.dtype.name for a in jax.tree.leaves(params)} == {"bfloat16"}
    assert {a.dtype.name for a in jax.tree.leaves(state)} == {"float32", "int32"}


def test_weight_decay_acts_about_as_adamws_and_has_a_mask():
    params = {"net": START, "idle": jnp.ones(3, "f4"), "kept": jnp.ones(3, "f4")}
    mask = {"net": True, "idle": True, "kept": False}
    schedule = optax.linear_schedule(3e-2, 0, 300)
    ours, theirs = (
        train(optimizer, params, 300, lambda p, *rows: loss(p["net"], *rows))[0]
        for optimizer in (
            dfl.whitened_gradient(total_steps=300, weight_decay=0.1, weight_decay_mask=mask),
            optax.adamw(schedule, weight_decay=0.1),
        )
    )
    assert 0.3 < np.log(ours["idle"][0]) / np.log(theirs["idle"][0]) < 3
    assert (ours["kept"] == 1).all()


@pytest.mark.parametrize(
    ("shapes", "limit"),
    [
        ([(64, 192), (64, 64), (64, 256), (256, 64)], 6),
        ([(3, 3, 32, 32)], 6),
        ([(64, 4), (4, 64)], 10),
    ],
)
def test_the_state_is_a_small_multiple_of_the_parameters(shapes, limit):
    params = [np.ones(shape, "f4") for shape in shapes]
    assert optax.tree.size(dfl.whitened_gradient().init(params)) < limit * optax.tree.size(params)


def test_the_work_of_a_step_does_not_grow_with_depth():
    def products(depth):
        params, optimizer = [jnp.ones((8, 8))] * depth, dfl.whitened_gradient()
        return str(jax.make_jaxpr(optimizer.update)(params, optimizer.init(params))).count(
            "dot_general"
        )

    assert products(2) == products(12) > 0


@BOTH
def test_a_saved_run_is_restored(make, tmp_path):
    params, state, _ = train(make(), START, 12)
    eqx.tree_serialise_leaves(tmp_path / "run.eqx", (params, state))
    assert eqx.tree_equal(
        dfl.load_state(tmp_path / "run.eqx", (START, make().init(START))), (params, state)
    )


def test_the_kl_of_a_step_is_near_the_true_one():
    optimizer = natural(structure=dfl.Dense(), estimator="exact", damping=1e-7)
    updates, state = optimizer.update(jax.grad(loss)(START), optimizer.init(START), START, inputs=X)
    with jax.enable_x64(True):
        wide = jax.tree.map(lambda a: a.astype(float), START)
        laws = (
            dfl.Categorical(logits=NET.apply(p, X))
            for p in (wide, optax.apply_updates(wide, updates))
        )
        assert_allclose(state.kl, dfl.kl(*laws).mean(), rtol=0.3)


@pytest.mark.parametrize(("structure", "skipped"), [(dfl.Dense(), 0), (dfl.Kronecker(), 1)])
def test_damping_that_is_lost_in_rounding_gives_no_nan(structure, skipped):
    """Four examples give a singular matrix. A dense one gets a ridge, and factors are refused."""
    optimizer = natural(structure=structure, damping=1e-30)
    grads = jax.grad(loss)(START, slice(4))
    updates, state = optimizer.update(grads, optimizer.init(START), START, inputs=X[:4])
    assert all(np.isfinite(a).all() for a in jax.tree.leaves((updates, state)))
    assert (state.skipped, optax.tree.vdot(updates, grads) < 0) == (skipped, not skipped)


def test_complex_leaves_reach_their_least_squares_solution(rng):
    x, truth = (rng.normal(size=(*shape, 2)) @ [0.3, 0.3j] for shape in [(64, 6), (6, 4)])
    params, optimizer = (0 * truth, np.array(0j), 1.0), dfl.whitened_gradient(total_steps=300)

    def error(p):
        return jnp.mean(abs(x @ (p[0] - truth) + p[1] - 0.2j) ** 2) + (p[2] - 1.1) ** 2

    def step(_, run):
        grads = jax.tree.map(jnp.conj, jax.grad(error)(run[0]))
        updates, state = optimizer.update(grads, run[1], run[0])
        return optax.apply_updates(run[0], updates), state

    found, _ = jax.lax.fori_loop(0, 300, step, (params, optimizer.init(params)))
    for leaf, expected in zip(found, (truth, 0.2j, 1.1), strict=True):
        assert_allclose(leaf, expected, atol=0.01)


def test_bad_input():
    optimizer = dfl.whitened_gradient(weight_decay=0.1)
    state = optimizer.init(jnp.ones((2, 3)))
    with pytest.raises(ValueError, match="other parameters"):
        optimizer.update(jnp.ones((2, 4)), state, jnp.ones((2, 4)))
    with pytest.raises(TypeError, match="needs the parameters"):
        optimizer.update(jnp.ones((2, 3)), state)
    with pytest.raises(ValueError, match="momentum"):
        dfl.whitened_gradient(momentum=1.0)
    with pytest.raises(ValueError, match="total_steps"):
        dfl.whitened_gradient(total_steps=0)


def moments_of_every_rank(rng, size):
    """Damped as `realign` has them, with spectra from flat to that of a single gradient."""
    shapes = [(size, rank) for rank in (1, 2, size // 2, size, 4 * size)]
    roots = [rng.normal(size=s) * rng.lognormal(0, a, (size, 1)) for s in shapes for a in (0, 3)]
    moments = np.stack([size * a @ a.T / np.sum(a**2) for a in (*roots, np.ones((size, 1)))])
    return moments + whitening.DAMPING * np.eye(size)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("size", [5, 256])
def test_cholesky_qr_is_a_qr_factorisation(rng, size, dtype):
    matrices = moments_of_every_rank(rng, size).astype(dtype)
    rounding = (size + 10) * np.finfo(dtype).eps  # Of a sum of so many products.
    with jax.default_matmul_precision("highest"):
        q = np.asarray(whitened._cholesky_qr(matrices), float)
    assert abs(q.mT @ q - np.eye(size)).max() < rounding
    lengths = np.linalg.norm(matrices, axis=1, keepdims=True)
    assert abs(np.tril(q.mT @ matrices, -1) / lengths).max() < rounding


def test_cholesky_qr_leaves_the_basis_of_a_singular_matrix_alone():
    matrices = np.array([[[1, 1], [0, 0]], [[0, 0], [0, 0]], [[0, 2], [3, 0]]], "f4")
    with jax.default_matmul_precision("highest"):
        found = whitened._cholesky_qr(matrices)
    assert_allclose(found, [np.eye(2), np.eye(2), np.eye(2)[::-1]], atol=1e-6)


def test_the_bases_stay_orthogonal_in_a_long_run():
    """TF32 products would let them drift. The stack is one for Cholesky QR on a GPU."""
    optimizer, params = dfl.whitened_gradient(), [jnp.zeros((32, 32), "f4")] * 9

    def step(state, key):
        return optimizer.update([*jax.random.normal(key, (9, 32, 32), "f4")], state)[1], None

    keys = jax.random.split(jax.random.key(0), 2000)
    (found,) = jax.lax.scan(step, optimizer.init(params), keys)[0].whitenings
    basis = np.asarray(found.left.basis, float)
    assert abs(basis.mT @ basis - np.eye(32)).max() < 1e-4
    assert abs(basis).max() < 0.9


def test_only_a_gpu_takes_cholesky_qr_and_at_full_precision():
    state = whitening.init(jnp, jnp.zeros((9, 32, 32), "f4"))
    traced = jax.jit(whitened._with_new_bases).trace(state)
    cpu, gpu = (traced.lower(lowering_platforms=(name,)).as_text() for name in ("cpu", "cuda"))
    assert ("geqrf" in cpu, "potrf" in cpu, "geqrf" in gpu) == (True, False, False)
    assert {"HIGHEST" in line for line in gpu.splitlines() if "dot_general" in line} == {True}
