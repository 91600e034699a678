import gc
import os

import jax
import pytest
from hypothesis import settings

# The tests spend most of their time compiling. CI's second run uses the full optimiser.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")
jax.config.update("jax_enable_x64", True)
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True, scope="module")
def release_compiled_code():
    """Each compiled function holds memory maps, and a process may only have so many."""
    yield
    jax.clear_caches()
    gc.collect()


@pytest.fixture
def compilations():
    """The names of the functions that JAX compiles during a test."""
    names = []

    def listen(event, _duration, **details):
        if event.endswith("backend_compile_duration"):
            names.append(details.get("fun_name"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield names
    jax.monitoring.unregister_event_duration_listener(listen)
