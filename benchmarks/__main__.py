"""Run the benchmarks: `python -m benchmarks [name ...]`. The output is Markdown."""

import argparse
import os
import platform

import jax

jax.config.update("jax_enable_x64", True)

from benchmarks import (  # noqa: E402
    convex,
    corpus,
    coverage,
    crossed,
    equations,
    families,
    fitting,
    geometry,
    inference,
    latency,
    latent,
    losses,
    minimize,
    mixtures,
    networks,
    policy,
    posteriordb,
    pytorch,
    regressions,
    responses,
    scale,
)
from benchmarks.suite import in_pytorch, report  # noqa: E402

IN_FLOAT32 = [report, in_pytorch, networks, pytorch, policy]  # As their users run them.
MODULES = [
    latency,
    fitting,
    regressions,
    responses,
    latent,
    crossed,
    losses,
    convex,
    corpus,
    coverage,
    families,
    geometry,
    minimize,
    equations,
]
MODULES += [*IN_FLOAT32, inference, mixtures, posteriordb, scale]
BENCHMARKS = {run.__name__: run for module in MODULES for run in module.BENCHMARKS}

if __name__ == "__main__":  # A benchmark may start processes, which import this module.
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(BENCHMARKS)} (default: all)")
    parser.add_argument("--seed", type=int, default=2027, help="for the synthetic data")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(BENCHMARKS):
        parser.error(f"no such benchmark: {', '.join(unknown)}")

    print(
        f"Python {platform.python_version()}, JAX {jax.__version__}, "
        f"{jax.devices()[0].device_kind}, {os.cpu_count()} cores, seed {arguments.seed}"
    )
    for name in arguments.names or BENCHMARKS:
        is_narrow = any(BENCHMARKS[name] in module.BENCHMARKS for module in IN_FLOAT32)
        jax.config.update("jax_enable_x64", not is_narrow)
        BENCHMARKS[name](arguments.seed)
