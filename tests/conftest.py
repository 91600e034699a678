import gc
import os
import sys
import zlib

import jax
import numpy as np
import pytest
from hypothesis import settings

import dualflat as dfl

# The tests spend most of their time tracing and compiling, so both are made quick. CI's later runs
# set XLA_FLAGS to nothing, and so use the compiler as users do.
QUICK = "--xla_backend_optimization_level=0 --xla_cpu_parallel_codegen_split_count=1"
if jax.__version_info__ < (0, 11):
    QUICK += " --xla_cpu_use_fusion_emitters=false"
os.environ.setdefault("XLA_FLAGS", QUICK)
jax.config.update("jax_traceback_in_locations_limit", 0)
gc.set_threshold(100_000, 20, 100)

jax.config.update("jax_enable_x64", True)
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=12, database=None)
settings.load_profile("seeded")


COMPILED = []
"""The names of the functions that JAX has compiled since its caches were last cleared."""


def record_compilations(names):
    """Have JAX append the name of each function that it compiles, and return the listener."""

    def listen(event, _duration, **details):
        if event.endswith("backend_compile_duration"):
            names.append(details.get("fun_name"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    return listen


record_compilations(COMPILED)


def pytest_collection_finish():
    gc.freeze()  # The collector need not walk through all the imported libraries again and again.


@pytest.fixture(autouse=True, scope="module")
def release_compiled_code():
    """Each compiled function holds memory maps, and a process may only have so many.

    Clearing the caches also drops the traces that modules share, so it is done only now and then.
    """
    yield
    if pyplot := sys.modules.get("matplotlib.pyplot"):  # It warns of more than 20 open figures.
        pyplot.close("all")
    if len(COMPILED) > 400:
        COMPILED.clear()
        jax.clear_caches()
        gc.collect()


def pytest_addoption(parser):
    parser.addoption("--always-compile", action="store_true", help="Run no trace on NumPy.")


@pytest.fixture
def always_compile():
    with dfl.always_compile():
        yield


@pytest.fixture(autouse=True)
def route(request):
    if request.config.getoption("--always-compile"):
        request.getfixturevalue("always_compile")


@pytest.fixture
def rng(request):
    """A generator seeded by the test's name, so its draws do not depend on which tests ran."""
    return np.random.default_rng(zlib.crc32(request.node.name.encode()))


@pytest.fixture
def compilations():
    """The names of the functions that JAX compiles during a test."""
    listen = record_compilations(names := [])
    yield names
    jax.monitoring.unregister_event_duration_listener(listen)
