"""`minimize` beside cvxpy, and a physics-informed network beside Adam and L-BFGS."""

import warnings
from functools import cache, partial

import cvxpy
import jax
import jax.numpy as jnp
import numpy as np
import optax
import scipy.sparse

import dualflat as dfl
from benchmarks import constrained, poisson
from benchmarks.timing import best_rate, race, seconds, table

GAP = 1e-6


def _with_cvxpy(likelihoods, solver, tolerance):
    # It helps cvxpy's solvers to scale the rows, and to drop entries that are too small to matter.
    rows = likelihoods / likelihoods.max(1, keepdims=True)
    rows = scipy.sparse.csr_array(np.where(rows > 1e-13, rows, 0))
    weights = cvxpy.Variable(rows.shape[1], nonneg=True)
    goal = cvxpy.Maximize(cvxpy.sum(cvxpy.log(rows @ weights)))
    names = {"CLARABEL": ["tol_gap_abs", "tol_gap_rel", "tol_feas"], "SCS": ["eps_abs", "eps_rel"]}
    options = dict.fromkeys(names[solver], tolerance)
    options |= {"time_limit" if solver == "CLARABEL" else "time_limit_secs": 60}
    try:
        with warnings.catch_warnings(action="ignore"):
            cvxpy.Problem(goal, [cvxpy.sum(weights) == 1]).solve(solver, **options)
    except cvxpy.SolverError:
        return np.inf
    return np.inf if weights.value is None else constrained.gap(likelihoods, weights.value)


def _best_peer(likelihoods, tolerances):
    """The quickest setting that reaches the gap, or else the one with the smallest gap."""
    tried = []
    for solver in ("CLARABEL", "SCS"):
        for tolerance in tolerances:
            run, gaps = partial(_with_cvxpy, likelihoods, solver, tolerance), []
            time = seconds(lambda run=run, gaps=gaps: gaps.append(run()))
            name = f"cvxpy, {solver} at {tolerance:g}: gap {gaps[0]:.1g}"
            tried.append((max(gaps[0], GAP), time, name, run))
            if gaps[0] <= GAP or time > 30:
                break
    return min(tried)[2:]


def simplex(seed):
    problems = {
        "Galaxies, 82 × 200": (constrained.galaxies(), 10.0 ** -np.arange(4, 15), 7),
        "Portfolio, 1,859 × 4": (constrained.portfolio(), 10.0 ** -np.arange(2, 15), 7),
        "Mixture, 5,000 × 300": (constrained.large_mixture(seed), [1e-8, 1e-11], 1),
    }
    for title, (likelihoods, tolerances, rounds) in problems.items():
        name, peer = _best_peer(likelihoods, tolerances)
        race(title, {"dualflat": partial(constrained.solve, likelihoods), name: peer}, rounds)
        result = constrained.solve(likelihoods)
        print(f"\n{result.steps} steps, gap {constrained.gap(likelihoods, result.params):.1g}")


def _first_order(optimizer, loss, steps):
    """A compiled run of an optax optimizer. It stops early at a loss of `goal`."""

    def step(carry):
        params, state, _, count = carry
        if isinstance(state[-1], optax.ScaleByZoomLinesearchState):
            value, grads = optax.value_and_grad_from_state(loss)(params, state=state)
        else:
            value, grads = jax.value_and_grad(loss)(params)
        updates, state = optimizer.update(
            grads, state, params, value=value, grad=grads, value_fn=loss
        )
        return optax.apply_updates(params, updates), state, value, count + 1

    @jax.jit
    def run(params, goal):
        first = params, optimizer.init(params), jnp.inf, 0
        return jax.lax.while_loop(lambda c: (c[2] > goal) & (c[3] < steps), step, first)

    return run


def pinn(seed):
    """The time to the loss that the best Adam has after 5,000 steps."""
    start, residuals = poisson.problem(seed)

    def loss(params):
        return jnp.sum(residuals(params) ** 2) / 2

    def adam(rate):
        schedule = optax.warmup_cosine_decay_schedule(0, rate, 100, 5000)
        return _first_order(optax.with_extra_args_support(optax.adam(schedule)), loss, 5000)

    def ours(steps):
        return dfl.least_squares(residuals, start, max_steps=steps, throw=False, progress=False)

    compilation, result = seconds(partial(ours, 2)), ours(100)

    @cache
    def with_adam(rate):
        run = adam(rate)
        return run, run(start, 0.0)

    rate = best_rate(lambda rate: float(with_adam(rate)[1][2]), 0.04)
    run_adam, (adams, _, goal, _) = with_adam(rate)
    goal = float(goal)
    steps = 1 + int(np.argmax(result.history <= goal))
    lbfgs = partial(_first_order(optax.lbfgs(memory_size=30), loss, 20_000), start, goal)
    contenders = {
        f"dualflat, {steps} steps": partial(ours, steps),
        f"Adam at {rate:.2g}, 5,000 steps": partial(run_adam, start, 0.0),
        f"L-BFGS, {lbfgs()[3]} steps": lbfgs,
    }
    race(f"Poisson equation, to a loss of {goal:.2g}", contenders, rounds=3)
    print(
        f"\nRelative error: {poisson.error(result.params):.2g} after {result.steps} steps, and "
        f"{poisson.error(adams):.2g} for Adam. We compile for {compilation:.3g} s."
    )


def matrix_free(seed):
    """Smoothing Poisson counts in the Fisher geometry, with one parameter for each count."""
    rows, geometry = [], dfl.Geometry.from_model(lambda t: dfl.Poisson(jnp.exp(t)))
    for size in (1_000, 10_000, 100_000):
        counts = np.random.default_rng(seed).poisson(np.exp(3 * np.sin(np.arange(size) / 500)))

        def loss(t, counts=counts):
            return jnp.sum(jnp.exp(t) - counts * t) + 5 * jnp.sum(jnp.diff(t) ** 2)

        def run(start, loss=loss):
            return dfl.minimize(
                loss, start, geometry=geometry, throw=False, max_steps=100, progress=False
            )

        start = jnp.zeros(size)
        result, memory = run(start), jax.jit(run).lower(start).compile().memory_analysis()
        time = seconds(partial(run, start))
        rows.append(
            [
                f"{size:,}",
                result.status.name,
                result.steps,
                f"{time:.3g}",
                memory.temp_size_in_bytes // size,
            ]
        )
    table("Matrix-free", ["parameters", "status", "steps", "warm (s)", "bytes per parameter"], rows)


BENCHMARKS = [simplex, pinn, matrix_free]
