import runpy
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import dualflat as dfl
from dualflat.execution import switch
from dualflat.execution.policy import lazy_jit

pytestmark = pytest.mark.jax_version


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="only a CPU runs traces on NumPy")
def test_a_function_is_compiled_once_it_has_run_often(compilations):
    function, x = lazy_jit(lambda x, scale: jnp.tanh(scale * x)), np.linspace(0, 1, 20_000)
    first = function(x, 0.5)
    assert compilations == []
    for scale in np.linspace(1, 0.5, 2000).tolist():
        last = function(x, scale)
    assert len(compilations) == 1
    np.testing.assert_allclose(first, np.tanh(x / 2), rtol=1e-14)
    np.testing.assert_allclose(last, first, rtol=1e-14)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="only a CPU runs traces on NumPy")
def test_a_loop_that_turns_out_long_is_compiled_midway(compilations):
    @lazy_jit
    def total(n):
        return jax.lax.fori_loop(0, n, lambda i, total: total + i, 0)

    assert int(total(np.int64(10))) == 45
    assert compilations == []
    assert int(total(np.int64(10**7))) == 10**7 * (10**7 - 1) // 2
    assert len(compilations) == 1


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="only a CPU runs traces on NumPy")
def test_the_switch_holds_within_its_context_only(compilations):
    inner, outer, later = (lazy_jit(lambda x: x + 1) for _ in range(3))
    with dfl.always_compile():
        with dfl.always_compile(False):
            assert (float(inner(1.0)), len(compilations)) == (2, 0)
        assert (float(outer(1.0)), len(compilations)) == (2, 1)
    assert (float(later(1.0)), len(compilations)) == (2, 1)


def test_the_environment_sets_the_switch_for_a_program(monkeypatch):
    code = "from dualflat.execution.switch import must_compile; assert must_compile.get()"
    monkeypatch.setenv("DUALFLAT_ALWAYS_COMPILE", "1")
    subprocess.run([sys.executable, "-c", code], check=True)
    monkeypatch.setenv("DUALFLAT_ALWAYS_COMPILE", "maybe")
    with pytest.raises(ValueError, match="must be 0 or 1"):
        runpy.run_path(switch.__file__)


def test_a_primitive_without_a_rule_is_compiled_alone(compilations):
    found = lazy_jit(lambda x: 2 * jax.lax.population_count(x + 1))(np.arange(4))
    assert found.tolist() == [2, 2, 4, 2]
    assert len(compilations) == 1


def test_side_effects_and_other_types_are_left_to_the_compiler():
    seen = []
    lazy_jit(lambda x: jax.debug.callback(seen.append, x))(1.5)
    jax.effects_barrier()
    assert seen == [1.5]
    assert lazy_jit(lambda x: abs(x * (3 + 4j)))(2.0) == 10
    assert lazy_jit(lambda x: x + 1)(jnp.bfloat16(256)) == 256


def test_leaves_that_are_not_arrays_pass_through():
    function = lazy_jit(lambda x, count, flag: (jnp.tile(x, count), repr(flag)))
    assert function(np.ones(2), 2, True)[1] == "True"
    assert function(np.ones(2), 2, 1)[1] == "1"
    assert function(np.ones(2), 3, 1)[0].shape == (6,)


def test_it_composes_with_transformations():
    cube = lazy_jit(lambda x: x**3)
    assert cube(2.0) == 8
    assert jax.jit(jax.vmap(jax.grad(cube)))(np.array([1.0, 2.0])).tolist() == [3, 12]
    assert jax.jit(lambda x: x + cube(2.0))(1.0) == 9


def test_a_result_does_not_change_with_the_callers_array():
    x = np.zeros(4096)
    found = lazy_jit(lambda x: x.reshape(64, 64))(x)
    x += 1
    assert not found.any()


@pytest.mark.parametrize(("x64", "dtype"), [(True, np.float64), (False, np.float32)])
def test_the_precision_is_that_of_each_call(x64, dtype):
    with jax.enable_x64(x64):
        assert ones().dtype == dtype


ones = lazy_jit(lambda: jnp.ones(2))


def test_constants_that_print_alike_stay_apart():
    with np.printoptions(precision=2, suppress=True):
        found = lazy_jit(lambda x: (x + 1e-9, x + 0.0, x + np.float64(1.001), x + np.float64(1)))(
            0.0
        )
    assert [*map(float, found)] == [1e-9, 0, 1.001, 1]
