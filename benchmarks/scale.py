"""Time and memory as the rows grow. Each size runs in a process of its own."""

import multiprocessing
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import psutil

import dualflat as dfl
from benchmarks.timing import seconds, table


def private_memory():
    """Resident megabytes, without the pages of mapped files, which the system can drop."""
    memory = psutil.Process().memory_info()
    return (memory.rss - memory.shared) / 1e6


def logistic(w, x):
    return dfl.Bernoulli(logits=x @ w)


def write_rows(folder, rows, columns, seed):
    rng, truth = np.random.default_rng(seed), np.linspace(-0.5, 0.5, columns)
    x = np.lib.format.open_memmap(folder / "x.npy", "w+", float, (rows, columns))
    y = np.lib.format.open_memmap(folder / "y.npy", "w+", bool, (rows,))
    for start in range(0, rows, 100_000):
        part = rng.normal(size=(100_000, columns)) + 2 * rng.integers(0, 3, (100_000, 1)) - 2
        x[start : start + 100_000] = part
        y[start : start + 100_000] = rng.logistic(size=100_000) < part @ truth


def prepare(task, folder, rows):
    if task == "fit":
        x, y = (np.load(folder / name, mmap_mode="r") for name in ("x.npy", "y.npy"))
        return lambda: dfl.fit(logistic, np.zeros(50), x, y, progress=False).steps
    if task == "fit_mixture":
        x, key = np.load(folder / "x.npy", mmap_mode="r"), jax.random.key(0)
        options = {"components": 3, "key": key, "progress": False}
        return lambda: dfl.fit_mixture(dfl.MultivariateNormal, x, **options).steps
    rng = np.random.default_rng(0)
    params = [jnp.float32(rng.normal(0, 0.1, shape)) for shape in [(64, 128), (128, 10)]]
    x = jnp.asarray(rng.standard_normal((rows, 64), np.float32))

    def model(params, x):
        return dfl.Categorical(logits=jnp.tanh(x @ params[0]) @ params[1])

    # A first step both measures and inverts.
    optimizer = dfl.natural_gradient(model, x[0])
    update, state = jax.jit(optimizer.update), optimizer.init(params)
    return lambda: int(update(params, state, params, inputs=x)[1].fisher.steps)


def measure(task, folder, rows):
    jax.config.update("jax_enable_x64", task != "Kronecker step")
    peak = [0]

    def watch():
        while True:
            peak[0] = max(peak[0], private_memory())
            time.sleep(0.005)

    threading.Thread(target=watch, daemon=True).start()
    run = prepare(task, folder, rows)
    steps = run()
    return steps, seconds(run, at_least=2), peak[0]


def scaling(seed):
    rows_of_table, spawn = [], multiprocessing.get_context("spawn")
    for task, fewer, columns in [
        ("fit", 10**6, 50),
        ("fit_mixture", 10**6, 10),
        ("Kronecker step", 10**5, 0),
    ]:
        times = []
        for rows in (fewer, 10 * fewer):
            with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1, spawn) as pool:
                if columns:
                    write_rows(Path(folder), rows, columns, seed)
                steps, taken, peak = pool.submit(measure, task, Path(folder), rows).result()
            times.append(taken)
            ratio = f"{taken / times[0]:.1f}"
            rows_of_table.append([task, f"{rows:,}", steps, f"{taken:.3g}", ratio, f"{peak:.0f}"])
    header = ["", "rows", "steps", "warm (s)", "ratio", "peak memory (MB)"]
    table("Ten times the rows", header, rows_of_table)


BENCHMARKS = [scaling]
