"""One device, four devices with explicit axes, and two processes with automatic ones."""

import contextlib
import os
import pickle
import socket
import subprocess
import sys
from pathlib import Path

import jax
import pytest
from numpy.testing import assert_allclose

from tests.data.cluster import work

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def expected():
    return work(
        jax.make_mesh((1,), ("rows",), (jax.sharding.AxisType.Auto,), devices=jax.devices()[:1])
    )


@contextlib.contextmanager
def launched(task, folder, processes):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    devices = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(4 // processes)}
    paths = os.pathsep.join([str(ROOT), *sys.path])
    started = [
        subprocess.Popen(
            [
                sys.executable,
                Path(__file__).with_name("cluster.py"),
                task,
                folder,
                address,
                str(rank),
            ],
            env=os.environ | devices | {"PYTHONPATH": paths},
            stdout=subprocess.PIPE,
            text=True,
        )
        for rank in range(processes)
    ]
    try:
        yield started
    finally:
        for process in started:
            process.kill()
            process.communicate()


def results_of(task, folder, processes):
    with launched(task, folder, processes) as started:
        assert [process.wait(timeout=400) for process in started] == [0] * processes
    return [pickle.loads((folder / f"{rank}.pickle").read_bytes()) for rank in range(processes)]


def assert_agreement(found, expected):
    for name, values in expected.items():
        tolerance = 5e-4 if name == "float32" else 1e-9
        assert_allclose(found[name], values, rtol=tolerance, atol=tolerance, err_msg=name)


@pytest.mark.jax_version
@pytest.mark.slow
def test_four_devices_agree_with_one_and_send_no_rows(tmp_path, expected):
    (found,) = results_of("alone", tmp_path, 1)
    assert_agreement(found, expected)
    shapes, message = found["traffic"]
    assert "1,16,16" in shapes  # An inverse that one device made.
    assert not {"37", "148"} & {size for shape in shapes for size in shape.split(",")}
    assert "`x` is NaN or missing in row 170" in message


@pytest.mark.slow
def test_two_processes_survive_a_death_by_resuming_and_agree_with_one_device(tmp_path, expected):
    with launched("break", tmp_path, 2) as (first, second):
        assert "waiting\n" in iter(second.stdout.readline, "")
        second.kill()
        assert first.wait(timeout=120) != 0
    assert (tmp_path / "run.eqx").exists()
    for found in results_of("resume", tmp_path, 2):
        assert_agreement(found, expected)
