"""Pairwise Fisher-Rao distances, beside geomstats."""

import json
import os
import subprocess
import tempfile
from pathlib import Path

import jax
import numpy as np

import dualflat as dfl
from benchmarks.timing import seconds, table

PEER_PYTHON = os.environ.get("DUALFLAT_GEOMSTATS_PYTHON")
"""geomstats 2.8 needs NumPy 1, so it has an environment of its own."""

PEER = """
import json, sys, time, warnings
import numpy as np
from geomstats.information_geometry import beta, dirichlet, gamma

warnings.simplefilter("ignore")
family, points = json.load(open(sys.argv[1]))
points = np.array(points)
if family == "Gamma":  # Its chart is (shape, mean).
    space, points = gamma.GammaDistributions(), np.c_[points[:, 0], points[:, 0] / points[:, 1]]
else:
    space = beta.BetaDistributions() if family == "Beta" else dirichlet.DirichletDistributions(3)
rows, columns = np.tril_indices(len(points), -1)
start = time.perf_counter()
distances = space.metric.dist(points[rows], points[columns])
json.dump([time.perf_counter() - start, distances.tolist()], open(sys.argv[1], "w"))
"""


def _peer(family, points):
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder) / "exchange.json"
        file.write_text(json.dumps([family, points.tolist()]))
        subprocess.run([PEER_PYTHON, "-c", PEER, file], check=True, capture_output=True)
        return json.loads(file.read_text())


def distances(seed):
    """The 190 distances among 20 points, with every parameter log-uniform in [0.6, 10]."""
    if PEER_PYTHON is None:
        print("\nSkipped the distances: DUALFLAT_GEOMSTATS_PYTHON is not set.")
        return
    rng, rows = np.random.default_rng(seed), []
    builders = {
        "Gamma": lambda a: dfl.Gamma(*a.T),
        "Beta": lambda a: dfl.Beta(*a.T),
        "Dirichlet": dfl.Dirichlet,
    }
    for family, build in builders.items():
        points = np.exp(
            rng.uniform(np.log(0.6), np.log(10), (20, 3 if family == "Dirichlet" else 2))
        )

        def ours(build=build, points=points):
            return dfl.pairwise_distances(build(points))

        jax.clear_caches()
        first = seconds(ours)
        rounds = [(seconds(ours, at_least=0.5), *_peer(family, points)) for _ in range(3)]
        warm, theirs = np.median([times[:2] for times in rounds], axis=0)
        gap = np.abs(np.array(rounds[0][2]) / ours()[np.tril_indices(20, -1)] - 1)
        ratio = np.median([b / a for a, b, _ in rounds])
        rows.append(
            [family, *(f"{a:.3g}" for a in (first, warm, theirs, ratio)), (~(gap < 0.01)).sum()]
        )
    header = [
        "",
        "first call (s)",
        "warm (s)",
        "geomstats (s)",
        "median ratio",
        "differ by 1%",
    ]
    table("190 Fisher-Rao distances", header, rows)


BENCHMARKS = [distances]
