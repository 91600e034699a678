"""`resample` beside NUTS and Pathfinder, on posteriordb and on hierarchical models.

`POSTERIORDB` names a folder whose `posteriors.py` has the NumPyro models by name, their reference
moments in `REF`, `load(name)` for the data and `compare(name, draws)` for the worst errors.

Each NUTS is one chain with its library's default warm-up, which is its quickest way to 4,000 draws.
"""

import importlib.util
import json
import multiprocessing
import os
import time
from functools import partial
from pathlib import Path

import blackjax
import jax
import numpy as np
import numpyro
from blackjax.adaptation.low_rank_adaptation import window_adaptation_low_rank
from blackjax.diagnostics import psis_weights

import dualflat as dfl
from benchmarks import hierarchical
from benchmarks.timing import table
from dualflat.execution import policy
from dualflat.inference.posteriors.stratified import systematic

COUNT, PATHS, SEEDS = 4000, 4, 5
FOLDER = Path(os.environ.get("POSTERIORDB", Path(__file__).parents[2] / "shared" / "posteriordb"))


def funnel():
    """A small model that takes each contender through all its imports."""
    scale = numpyro.sample("scale", numpyro.distributions.HalfCauchy(5))
    z = numpyro.sample("z", numpyro.distributions.Normal().expand([3]))
    numpyro.sample("y", numpyro.distributions.Normal(scale * z, 3), obs=np.array([5, 0, -4]))


def ours_for(model):
    def run(key):
        first, second = jax.random.split(key)
        target = dfl.from_numpyro(model)
        posterior = dfl.fit_posterior(target.log_density, target.start, key=first, progress=False)
        result = posterior.resample(second, COUNT, throw=False)
        return target.constrain(result), result.method if result.is_reliable else "refused"

    return run


def nutpie_for(model, is_low_rank, seconds=None):
    """nutpie's NUTS, which calls JAX's compiled gradient as it does for a PyMC model.

    It raises `TimeoutError` if it is still sampling after `seconds`.
    """
    import nutpie
    from nutpie.compiled_pyfunc import from_pyfunc

    target = dfl.from_numpyro(model)
    both = jax.jit(jax.value_and_grad(target.log_density))

    def log_density(z):
        value, gradient = both(z)
        return float(value), np.asarray(gradient)

    def run(key):
        compiled = from_pyfunc(
            target.size,
            lambda: log_density,
            lambda *_: lambda z: {"z": z},
            [np.dtype(float)],
            [(target.size,)],
            ["z"],
        )
        options = {"chains": 1, "progress_bar": False, "save_warmup": False}
        options["low_rank_modified_mass_matrix"] = is_low_rank
        seed = int(jax.random.key_data(key)[-1])
        sampler = nutpie.sample(compiled, draws=COUNT, seed=seed, blocking=False, **options)
        try:
            trace = sampler.wait(timeout=seconds)
        except TimeoutError:
            sampler.cancel()
            raise
        return target.constrain(trace.posterior["z"].values[0]), ""

    return run


def blackjax_for(model):
    """BlackJAX's NUTS with its low-rank Fisher adaptation, compiled as one program."""
    target = dfl.from_numpyro(model)

    @jax.jit
    def chain(key):
        keys = jax.random.split(key, 3)
        start = jax.random.uniform(keys[0], (target.size,), minval=-2, maxval=2)
        warm_up = window_adaptation_low_rank(blackjax.nuts, target.log_density)
        (state, tuned), _ = warm_up.run(keys[1], start)
        kernel = blackjax.nuts(target.log_density, **tuned)

        def step(state, key):
            return (state := kernel.step(key, state)[0]), state.position

        return jax.lax.scan(step, state, jax.random.split(keys[2], COUNT))[1]

    return lambda key: (target.constrain(chain(key)), "")


def pathfinder_for(model):
    """Several paths from random starts, with importance resampling, as `multipathfinder` has it.

    That function's 30 steps stop far short on unscaled covariates, and it is slow with more, since
    it scores each step with all the draws. So the paths run in turn here, as they do in Stan.
    """
    target = dfl.from_numpyro(model)

    @jax.jit
    def path(key):
        keys = jax.random.split(key, 3)
        start = jax.random.uniform(keys[0], (target.size,), minval=-2, maxval=2)
        options = {"num_samples": 50, "maxiter": 200, "ftol": -1, "maxls": 50}
        state, _ = blackjax.pathfinder.approximate(keys[1], target.log_density, start, **options)
        x, log_q = blackjax.pathfinder.sample(keys[2], state, COUNT)
        return x, jax.vmap(target.log_density)(x) - log_q

    smoothed = jax.jit(psis_weights)

    def run(key):
        keys = jax.random.split(key, PATHS + 1)
        x, ratios = map(np.concatenate, zip(*map(path, keys[1:]), strict=True))
        weights = np.exp(smoothed(np.where(np.isfinite(ratios), ratios, -1e300))[0])
        rng = np.random.default_rng(np.asarray(jax.random.key_data(keys[0])))
        return target.constrain(x[systematic(rng, weights, COUNT)]), ""

    return run


def problems():
    """Yield each posterior's name, its model, and a function for the worst errors of draws."""
    spec = importlib.util.spec_from_file_location("models", FOLDER / "posteriors.py")
    spec.loader.exec_module(models := importlib.util.module_from_spec(spec))
    references = json.loads(hierarchical.REFERENCE.read_text())

    def of_posteriordb(name, draws):
        (_, mean), (_, ratio) = models.compare(name, draws)
        return mean, abs(ratio - 1)

    def of_hierarchical(name, draws):
        rows = []
        for site, (mean, deviation) in references[name]["moments"].items():
            x = np.reshape(draws[site], (COUNT, -1))
            rows.append([abs(x.mean(0) - mean) / deviation, abs(x.std(0) / deviation - 1)])
        return np.hstack(rows).max(1)

    for name in models.REF:
        yield name, partial(getattr(models, name), models.load(name)), partial(of_posteriordb, name)
    for make in hierarchical.HELD_OUT:
        yield make.__name__, make(), partial(of_hierarchical, make.__name__)


def measure(contender, model, keys, errors):
    """Return the seconds of each call, the first from empty caches, its errors, and its note."""
    jax.clear_caches()
    policy._routine.cache_clear()
    start, times, found, notes = time.perf_counter(), [], [], []
    run = contender(model)
    for key in keys:
        draws, note = run(key)
        draws = jax.device_get(draws)
        times.append(time.perf_counter() - start)
        found.append(errors(draws))
        notes.append(note)
        start = time.perf_counter()
    return times, np.nan_to_num(found, nan=np.inf), notes


def _accuracy(seed):
    keys, rows = list(jax.random.split(jax.random.key(seed), SEEDS)), []
    for name, model, errors in problems():
        times, found, notes = measure(ours_for, model, keys, errors)
        other_times, other, _ = measure(pathfinder_for, model, keys, errors)
        cells = (f"{m:.3f}, {s:.1%}" for m, s in (found.max(0), np.median(other, 0)))
        seconds = times[0], np.median(times[1:]), other_times[0], np.median(other_times[1:])
        counts = notes.count("MCMC"), notes.count("refused")
        rows.append([name, *cells, *counts, *(f"{s:.2f}" for s in seconds)])
    header = ["", "dualflat's worst seed", "Pathfinder's median", "by MCMC", "refused"]
    header += ["dualflat, first (s)", "warm", "Pathfinder, first", "warm"]
    table(f"Worst error of a mean, and of a standard deviation, for {SEEDS} seeds", header, rows)


def _times(seed):
    keys, rows, ratios = [jax.random.key(seed)], [], []
    low_rank = partial(nutpie_for, is_low_rank=True)
    for contender in (ours_for, low_rank):  # None pays for imports, or for starting the compiler.
        contender(funnel)(keys[0])
    least = measure(blackjax_for, funnel, keys, lambda _: 0)[0][0]  # It is nearly all compiling.

    def timed(contender, model, errors):
        try:
            (seconds,), found, notes = measure(contender, model, keys, errors)
        except TimeoutError:
            return np.inf, "slower"
        is_off = np.any(found > [0.1, 0.15]) or "refused" in notes
        return seconds, f"{seconds:.2f}" + "†" * bool(is_off)

    for name, *problem in problems():
        ours, first = timed(ours_for, *problem), timed(low_rank, *problem)
        second = timed(partial(nutpie_for, is_low_rank=False, seconds=first[0]), *problem)
        best = min(first[0], second[0])
        third = timed(blackjax_for, *problem) if best > least else (np.inf, "slower")
        ratios.append(ours[0] / min(best, third[0]))
        rows.append(
            [name, *(cell for _, cell in (ours, first, second, third)), f"{ratios[-1]:.2f}"]
        )
    rows.append(["Median", *[""] * 4, f"{np.median(ratios):.2f}"])
    header = ["", "dualflat", "nutpie, low rank", "diagonal", "BlackJAX", "ours over the quickest"]
    table("Seconds of a first call", header, rows)
    print("\n† An error is above 0.1 standard deviations or 15%.", end=" ")
    print(f"BlackJAX is not run if nutpie beats the {least:.1f} s that it takes for four unknowns.")


def _on_one_core(compare, seed):
    """On two cores Pathfinder's compiled path can hang, so each comparison runs on one."""
    if not FOLDER.is_dir():
        return print("\nSet POSTERIORDB to run this benchmark.")
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores)})
    context = multiprocessing.get_context("spawn")
    with context.Pool(1, _use_float64) as pool:
        os.sched_setaffinity(0, cores)
        return pool.apply(compare, (seed,))


def _use_float64():
    jax.config.update("jax_enable_x64", True)


def posteriordb(seed):
    _on_one_core(_accuracy, seed)


def posterior_times(seed):
    _on_one_core(_times, seed)


BENCHMARKS = [posteriordb, posterior_times]
