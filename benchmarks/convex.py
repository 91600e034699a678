"""Three problems from information theory beside cvxpy, and potentials by hand beside our own."""

import warnings
from functools import partial, reduce
from itertools import product

import cvxpy
import jax
import jax.numpy as jnp
import numpy as np
import scipy

import dualflat as dfl
from benchmarks.timing import seconds, table

SIMPLEX = dfl.potentials.SimplexEntropy()


def design(rng, count=3000, size=25):
    """The D-optimal weights of candidate experiments."""
    x = rng.normal(size=(count, size)) * rng.lognormal(0, 0.2, (count, 1))

    def peer():
        w = cvxpy.Variable(count, nonneg=True)
        outer = np.einsum("ni,nj->ijn", x, x).reshape(-1, count)
        matrix = cvxpy.reshape(outer @ w, (size, size), "C")
        return cvxpy.Problem(cvxpy.Maximize(cvxpy.log_det(matrix)), [cvxpy.sum(w) == 1]), w

    return lambda w: -jnp.linalg.slogdet(x.T * w @ x)[1], np.ones(count) / count, SIMPLEX, peer


def capacity(rng, inputs=1500, outputs=1000):
    """The input distribution that carries most through a discrete memoryless channel."""
    channel = rng.dirichlet(np.full(outputs, 0.3), inputs)
    noise = scipy.special.entr(channel).sum(1)

    def peer():
        p = cvxpy.Variable(inputs, nonneg=True)
        goal = cvxpy.Maximize(cvxpy.sum(cvxpy.entr(p @ channel)) - p @ noise)
        return cvxpy.Problem(goal, [cvxpy.sum(p) == 1]), p

    def loss(p):
        return p @ noise + (p @ channel) @ jnp.log(p @ channel)

    return loss, np.ones(inputs) / inputs, SIMPLEX, peer


def tomography(rng, qubits=5, shots=200):
    """The most likely state, from measurements in all products of the Pauli bases."""
    size, root = 2**qubits, 0.5**0.5
    bases = np.eye(2), root * np.array([[1, 1], [1, -1]]), root * np.array([[1, 1j], [1, -1j]])
    vectors = np.vstack([reduce(np.kron, axes) for axes in product(bases, repeat=qubits)])
    factor = rng.normal(size=(size, 2, 2)) @ [1, 1j]
    probs = np.sum(abs(vectors.conj() @ factor) ** 2, 1).reshape(-1, size)
    counts = rng.multinomial(shots, probs / probs.sum(1, keepdims=True)).ravel()
    vectors, shares = vectors[counts > 0], counts[counts > 0] / counts.sum()

    def loss(state):
        return -shares @ jnp.log(jnp.sum(vectors.conj() @ state * vectors, 1).real)

    def peer():
        state = cvxpy.Variable((size, size), hermitian=True)
        rows = np.einsum("ni,nj->nij", vectors.conj(), vectors).reshape(len(vectors), -1)
        seen = cvxpy.real(scipy.sparse.csr_array(rows) @ cvxpy.vec(state, "C"))
        limits = [state >> 0, cvxpy.real(cvxpy.trace(state)) == 1]
        return cvxpy.Problem(cvxpy.Maximize(shares @ cvxpy.log(seen)), limits), state

    return loss, np.eye(size, dtype=complex) / size, dfl.potentials.VonNeumann(True), peer


PROBLEMS = {
    design: ("SCS", "CLARABEL"),
    capacity: ("SCS", "CLARABEL"),
    tomography: ("CLARABEL", "SCS"),
}
"""Each problem, with cvxpy's solvers in the order of their speed on it."""


def _feasible(point):
    """A peer's answer with its slightly negative weights or eigenvalues put to 0."""
    if point.ndim == 1:
        return np.maximum(point, 0) / np.maximum(point, 0).sum()
    values, axes = np.linalg.eigh(point)
    return axes * _feasible(values) @ axes.conj().T


def _timed(function):
    """Return the seconds that a call takes, and its result."""
    results = []
    return seconds(lambda: results.append(function())), results[0]


def _with_cvxpy(peer, solver, time_limit):
    problem, variable = peer()
    limit = {"time_limit" if solver == "CLARABEL" else "time_limit_secs": time_limit}
    try:
        with warnings.catch_warnings(action="ignore"):
            problem.solve(solver, **limit)
    except cvxpy.SolverError:
        return None
    return variable.value


def convex(seed):
    def rows():
        for draw, solvers in PROBLEMS.items():
            loss, start, geometry, peer = draw(np.random.default_rng(seed))
            jax.clear_caches()
            ours = partial(dfl.minimize, loss, start, geometry=geometry, progress=False)
            first, result = _timed(ours)
            yield [draw.__name__, "dualflat", f"{first:.2f}", f"gap {result.gap:.1g}"]
            time_limit = 45
            for solver in solvers:
                taken, point = _timed(partial(_with_cvxpy, peer, solver, time_limit))
                excess = np.nan if point is None else loss(_feasible(point)) - result.loss
                if excess < 1e-5:  # The next solver matters only if it is quicker than this one.
                    time_limit = min(time_limit, taken)
                yield [draw.__name__, solver, f"{taken:.2f}", f"{excess:.1g}"]

    table("First calls, at defaults", ["", "", "s", "loss above ours"], rows())


def by_hand(seed):
    """A nonnegative least squares, and a box, under a potential of ours and the same by hand."""
    rng, rows = np.random.default_rng(seed), []
    entropy = lambda x: (x * jnp.log(x)).sum()  # noqa: E731
    pairs = {
        "orthant": (dfl.potentials.OrthantEntropy(), dfl.Potential(entropy)),
        "box": (dfl.potentials.FermiDirac(), dfl.Potential(lambda x: entropy(x) + entropy(1 - x))),
    }
    for (name, geometries), size in product(pairs.items(), (5, 100, 1000)):
        matrix, target = rng.normal(size=(2 * size, size)) / size**0.5, rng.normal(size=2 * size)

        def loss(x, matrix=matrix, target=target):
            return jnp.sum((matrix @ x - target) ** 2)

        times = []
        for geometry in geometries:
            jax.clear_caches()
            run = partial(dfl.minimize, loss, np.full(size, 0.5), geometry=geometry, progress=False)
            times.append(seconds(run))
        rows.append([name, size, *(f"{a:.2f}" for a in times), f"{times[1] / times[0]:.1f}"])
    table("First calls", ["", "parameters", "built in (s)", "by hand (s)", "ratio"], rows)


BENCHMARKS = [convex, by_hand]
