"""The work that test_devices.py compares, as a script for one process or for each of two."""

import contextlib
import gc
import pickle
import re
import sys
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

import dualflat as dfl
from examples import distributed
from examples.distributed import own_rows, train

STEPS = 12


def poisson(w, x):
    return dfl.Poisson(jnp.exp(x @ w))


def train_in_float32(mesh):
    """The arguments of the next step. They start on the mesh, so one compilation serves all."""
    rng, whole = np.random.default_rng(0), jax.NamedSharding(mesh, jax.P())
    shapes = {"hidden": (4, 16), "output": (16, 2)}
    params = {name: rng.normal(0, 0.5, shape).astype("f4") for name, shape in shapes.items()}
    start = params, jax.device_get(distributed.optimizer.init(params))
    params, state = jax.tree.map(lambda a: jax.make_array_from_process_local_data(whole, a), start)
    for _ in range(STEPS):
        x = rng.normal(size=(4 * 37 - 3, 4)).astype("f4")
        (x, y), weights = dfl.shard((own_rows(x), own_rows(x[:, 0] * x[:, 1] > 0)), mesh)
        params, state, loss = distributed.step(params, state, x, y, weights)
        loss.block_until_ready()
    return params, state, x, y, weights


def work(mesh, checkpoint=None):
    rng, key = np.random.default_rng(5), jax.random.key(5)
    x = rng.normal(size=(203, 4))
    y = rng.poisson(np.exp(x @ [0.9, 0.2, 0, -0.1]))
    (x, y), weights = dfl.shard((own_rows(x), own_rows(y)), mesh)
    *_, (_, _, params) = train(mesh, STEPS, checkpoint, np.float64)
    if mesh.size == 1:  # The reference has plain arrays, which also spares most of its compiling.
        x, y, weights, params = jax.device_get((x, y, weights, params))
    fit = dfl.fit(poisson, jnp.zeros(4), x, y, weights=weights, chunk_size=20)
    options = {"structure": dfl.Kronecker(), "estimator": "sampled", "key": key, "weights": weights}
    metric = dfl.fisher(distributed.model, params, x, **options)
    mixture = dfl.fit_mixture(dfl.Poisson, y, weights=weights, components=2, key=key, restarts=1)
    posterior = dfl.fit_posterior(
        lambda z: -(z**2) / 2,
        dfl.Normal(0, 1),
        key=key,
        log_likelihood=lambda z, row: row[1] * z * row[0][0] - jnp.exp(z * row[0][0]),
        data=(x, y),
        weights=weights,
        batch_size=16,
    )

    found = {
        "training": params,
        "fit": (fit.params, fit.stderr, fit.log_likelihood, fit.observations),
        "fisher": metric.mv(params),
        "mixture": (mixture.params, mixture.bic),
        "posterior": (posterior.params, posterior.elbo),
        "float32": train_in_float32(mesh)[0],
    }
    return {name: np.asarray(ravel_pytree(jax.device_get(a))[0]) for name, a in found.items()}


def traffic(mesh):
    """The shapes that a training step sends between devices, and the message for a bad row."""
    program = distributed.step.lower(*train_in_float32(mesh))
    collectives = r"= (.*?) (?:all-gather|all-reduce|all-to-all|collective-permute)\("
    sent = " ".join(re.findall(collectives, program.compile().as_text()))
    x = np.where(np.arange(203)[:, None] == 170, np.nan, np.ones((203, 4)))
    (x, y), weights = dfl.shard((x, np.ones(203)), mesh)
    try:
        dfl.fit(poisson, jnp.zeros(4), x, y, weights=weights, chunk_size=20)
    except dfl.DomainError as error:
        return re.findall(r"f32\[([\d,]*)\]", sent), str(error)


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_traceback_in_locations_limit", 0)  # These two make tracing quicker.
    gc.disable()
    task, folder = sys.argv[1], Path(sys.argv[2])
    if task != "alone":
        distributed.join(sys.argv[3], 2, int(sys.argv[4]))
    kind = jax.sharding.AxisType.Explicit if task == "alone" else jax.sharding.AxisType.Auto
    mesh = jax.make_mesh((jax.device_count(),), ("rows",), (kind,))
    if task == "break":
        for i, *_ in train(mesh, STEPS, folder / "run.eqx", np.float64):
            if i == 7 and jax.process_index() == 1:
                print("waiting", flush=True)
                time.sleep(600)
    with jax.set_mesh(mesh) if task == "alone" else contextlib.nullcontext():
        found = work(mesh, folder / "run.eqx") | (
            {"traffic": traffic(mesh)} if task == "alone" else {}
        )
    (folder / f"{jax.process_index()}.pickle").write_bytes(pickle.dumps(found))
