"""Optimizers that are fed drawn gradients, with idle leaves and bad batches, and are resumed.

The network optimizers are judged by invariances and by each other, and the rest by closed forms.
"""

from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from numpy.testing import assert_allclose
from scipy.special import softmax

import dualflat as dfl
from tests.generated.training import check_run, draw_complex, draw_script, draw_shapes

SHARE = 1
QUICK = 8

HAS_TORCH = find_spec("torch") is not None


def run(case):
    problems = {
        "WhitenedGradient": in_pytorch if HAS_TORCH else whitened_gradient,
        "whitened_gradient": whitened_gradient,
        "natural_gradient": natural_gradient,
        "mirror_descent": mirror_descent,
        "trust_region": trust_region,
    }
    case.pick("optimizer", problems, [74, 8, 4, 7, 7])(case)  # Compiling costs seconds.


def draw_total_steps(case, script):
    steps = len(script.gradients)
    return case.pick("total_steps", [None, steps, 10 * steps])


def in_pytorch(case):
    runs, rng = import_module("tests.generated.torch_runs"), case.rng
    script = draw_complex(case, draw_script(case, shapes := draw_shapes(case)))
    choices = case.pick("dtypes", [*([name] for name in runs.DTYPES), [*runs.DTYPES]])
    dtypes = rng.choice(choices, len(shapes))
    owners, decay = rng.integers(3, size=len(shapes)), case.pick("weight decay", [0, 0, 0.1])
    groups = [
        {
            "params": np.flatnonzero(owners == owner).tolist(),
            "lr": float(rng.choice([0, 0.1, 1, 1, 3])),
            "momentum": float(rng.choice([0, 0.5, 0.9, 0.9, 0.99])),
            "weight_decay": decay,
        }
        for owner in np.unique(owners)
    ]
    total_steps, scheduler = (
        draw_total_steps(case, script),
        case.pick("scheduler", [*runs.SCHEDULERS]),
    )
    recipe = case.note("groups", groups), total_steps, scheduler
    resume, is_none = case.pick("resumed by", runs.RESUMPTIONS), case.flag("idle as None")
    play = partial(runs.play, dtypes=dtypes, recipe=recipe, resume=resume, is_idle_none=is_none)
    is_sparse = case.aside("idle rows", 0.3)
    script = script.with_idle_rows() if is_sparse else script
    check_run(partial(play, is_sparse=is_sparse), script, has_weight_decay=decay and not is_none)
    if is_sparse:
        exact = partial(play, script, dtypes=["float64"] * len(shapes))
        assert_same_end(script, exact(is_sparse=True), exact(is_sparse=False))


def assert_same_end(script, path, other):
    for start, found, expected in zip(script.start, path[-1], other[-1], strict=True):
        travel = abs(expected - start).max(initial=0)
        assert_allclose(found, expected, rtol=1e-12, atol=1e-6 * travel)


def player(optimizer, dtype=float, **extra):
    """A function from a script to the leaves at its start and after each step."""

    def read(a):
        return jnp.asarray(
            a, jnp.promote_types(dtype, "complex64") if np.iscomplexobj(a) else dtype
        )

    def play(script):
        params = [*map(read, script.start)]
        state, path = optimizer.init(params), [params]
        for step, gradients in enumerate(script.gradients):
            if step in script.pauses:
                with TemporaryDirectory() as folder:
                    eqx.tree_serialise_leaves(file := Path(folder, "run.eqx"), state)
                    state = dfl.load_state(file, optimizer.init(path[0]))
            gradients = [*map(read, gradients)]
            updates, state = optimizer.update(gradients, state, params, **extra)
            path.append(params := optax.apply_updates(params, updates))
        return jax.device_get(path)

    return play


def whitened_gradient(case):
    script = draw_complex(case, draw_script(case, shapes := draw_shapes(case)))
    total_steps, dtype = draw_total_steps(case, script), case.pick("dtype", ["float32", "float64"])
    rate, decay = case.pick("rate", [0.1, 1.0, 3.0]), case.pick("weight decay", [0, 0, 0.1])
    momentum = case.pick("momentum", [0.0, 0.5, 0.9, 0.9])
    optimizer = dfl.whitened_gradient(
        total_steps=total_steps, learning_rate=rate, weight_decay=decay, momentum=momentum
    )
    script = script.with_idle_rows() if case.aside("idle rows", 0.3) else script
    path = check_run(player(optimizer, dtype), script, decay)
    if HAS_TORCH and dtype == "float64":
        group = {"params": range(len(shapes)), "lr": rate, "weight_decay": decay}
        group["momentum"] = momentum
        play = import_module("tests.generated.torch_runs").play
        other = play(
            script._replace(pauses=set()), [dtype] * len(shapes), ([group], total_steps, "none")
        )
        assert_same_end(script, path, other)


def natural_gradient(case):
    """Its steps depend on the loss's unit, which is that of a log-likelihood."""

    def model(p, x):
        return dfl.Categorical(logits=jnp.tanh(x @ p[0] + p[1]) @ p[2])

    inputs, width = case.rng.normal(size=(16, 3)), case.pick("width", [1, 4, 17])
    script = draw_script(case, [(3, width), (width,), (width, 2)])
    structures = [dfl.Kronecker(), dfl.Diagonal(), dfl.BlockDiagonal()]
    structure = case.pick("structure", {type(a).__name__: a for a in structures})
    total_steps = draw_total_steps(case, script)
    optimizer = dfl.natural_gradient(model, inputs[0], total_steps=total_steps, structure=structure)
    check_run(player(optimizer, inputs=inputs), script, has_weight_decay=False, has_unit=True)


def finite_gradients(script):
    """The steps of the only leaf that are not skipped."""
    return [a for (a,) in script.gradients if np.isfinite(a).all()]


def mirror_descent(case):
    """Multiplicative weights."""
    script = draw_script(case, [(case.pick("size", [2, 5]),)])
    (logits,), gradients = script.start, finite_gradients(script)
    rate = case.magnitude("largest move", 0.01, 100) / (np.abs(gradients).max() or 1)
    play = player(dfl.mirror_descent(dfl.potentials.SimplexEntropy(), rate))
    (found,) = play(script._replace(start=[softmax(logits)]))[-1]
    assert_allclose(found, softmax(logits - rate * sum(gradients)), atol=1e-10)


def trust_region(case):
    """For unit normals, a step is −gradient, cut to the length √(2 × the limit)."""
    script = draw_script(case, [(case.pick("size", [1, 3]),)])
    limit, rate = case.magnitude("limit", 1e-4, 1), case.magnitude("rate", 1e-3, 10)
    geometry = dfl.Geometry.from_model(lambda t: dfl.Normal(t[0], 1.0))
    (found,) = player(dfl.trust_region(geometry, limit, learning_rate=rate))(script)[-1]
    radius = np.sqrt(2 * limit)
    steps = [
        rate * a * radius / max(radius, rate * np.linalg.norm(a)) for a in finite_gradients(script)
    ]
    assert_allclose(found, script.start[0] - sum(steps), atol=1e-6 * np.abs(steps).sum() + 1e-14)
