"""Converting expectation parameters back, beside efax."""

import sys

import jax
import jax.numpy as jnp
import numpy as np
from scipy import special

import dualflat as dfl
from benchmarks.timing import race, table

HAS_PEER = sys.version_info >= (3, 12)
if HAS_PEER:
    import efax

COUNT = 10_000


def _log_uniform(rng, low, high, shape=COUNT):
    return np.exp(rng.uniform(np.log(low), np.log(high), shape))


def _gamma(rng, low, high):
    shape, rate = _log_uniform(rng, low, high), _log_uniform(rng, 0.1, 10)
    eta = np.column_stack([special.digamma(shape) - np.log(rate), shape / rate])
    return shape, eta, lambda eta: efax.GammaEP(eta[:, 1], eta[:, 0]).to_nat().shape_minus_one + 1


def _dirichlet(rng, low, high):
    alpha = _log_uniform(rng, low, high, (COUNT, 5))
    eta = special.digamma(alpha) - special.digamma(alpha.sum(-1, keepdims=True))
    return alpha, eta, lambda eta: efax.DirichletEP(eta).to_nat().alpha_minus_one + 1


def _von_mises(rng, low, high):
    k, angle = _log_uniform(rng, low, high), rng.uniform(-np.pi, np.pi, COUNT)
    eta = (special.i1e(k) / special.i0e(k) * np.array([np.cos(angle), np.sin(angle)])).T

    def peer(eta):
        return jnp.linalg.norm(
            efax.VonMisesFisherEP(eta).to_nat().mean_times_concentration, axis=-1
        )

    return k, eta, peer


def inversions(seed):
    """10,000 at once. SciPy computes the expectations, so the truth is independent of both."""
    if not HAS_PEER:
        print("\nSkipped the inversions: efax needs Python 3.12 or later.")
        return
    rng, rows = np.random.default_rng(seed), []
    for family, draw in [
        (dfl.Gamma, _gamma),
        (dfl.Dirichlet, _dirichlet),
        (dfl.VonMises, _von_mises),
    ]:
        for low, high in [(0.5, 20), (0.02, 1000)]:
            truth, eta, peer = draw(rng, low, high)
            eta, peer = jnp.asarray(eta), jax.jit(peer)
            contenders = {
                "dualflat": lambda f=family, eta=eta: f.from_expectation(eta).concentration,
                "efax": lambda peer=peer, eta=eta: peer(eta),
            }
            title = f"{family.__name__}, concentrations in [{low}, {high}]"
            race(title, contenders)
            rows.append([title])
            for run in contenders.values():
                errors = np.abs(np.asarray(run()) / truth - 1).reshape(COUNT, -1).max(1)
                rows[-1] += [(~(errors < 1e-3)).sum(), f"{np.nanmax(errors):.0e}"]
    header = ["", "dualflat: NaN or off by 0.1%", "worst", "efax: NaN or off by 0.1%", "worst"]
    table("Accuracy of the inversions", header, rows)


BENCHMARKS = [inversions]
