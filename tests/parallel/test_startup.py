"""Start-up against mocks of the chips, the metadata server, the Pathways client and the meeting itself."""

import socket
import sys
from unittest import mock

import jax
import pytest
from jax._src import cloud_tpu_init, hardware_utils
from jax._src.clusters import cloud_tpu_cluster

from reloom.errors import RunError, UserError
from reloom.parallel import cluster, tpu
from reloom.parallel.cluster import Address
from reloom.parallel.startup import start

real_join = cluster.join


@pytest.fixture(autouse=True)
def world(monkeypatch):
    """Records what start-up asks for, and lets none of it happen."""
    world = mock.Mock(metadata={}, settings={})
    monkeypatch.setattr(cluster, "join", world.join)
    monkeypatch.setattr(jax, "devices", world.devices)
    monkeypatch.setattr(jax.config, "update", world.settings.__setitem__)
    monkeypatch.setattr(socket.socket, "connect", world.connect)
    monkeypatch.setattr(socket, "gethostbyname", world.gethostbyname)
    world.get_metadata.side_effect = lambda key: (world.metadata.get(key, ""), 200 if key in world.metadata else 404)
    monkeypatch.setattr(cloud_tpu_cluster, "get_metadata", world.get_metadata)
    monkeypatch.setattr(hardware_utils, "num_available_tpu_chips_and_device_id", lambda: (0, None))
    return world


@pytest.fixture
def chips(monkeypatch):
    monkeypatch.setattr(hardware_utils, "num_available_tpu_chips_and_device_id", lambda: (4, None))
    monkeypatch.setattr(cloud_tpu_init, "get_tpu_library_path", lambda: "libtpu.so")
    monkeypatch.setattr(cloud_tpu_cluster, "running_in_cloud_tpu_vm", True)


@pytest.fixture
def worker(chips, world, monkeypatch):
    def become(number, of):
        monkeypatch.delenv("TPU_SKIP_MDS_QUERY")  # JAX now asks `get_metadata`, which is the mock.
        world.metadata["agent-worker-number"] = str(number)
        world.metadata["worker-network-endpoints"] = ",".join(f"w:{i}:127.0.0.{i + 1}" for i in range(of))

    return become


def set_variables(monkeypatch, **variables):
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))


def test_without_flags_nothing_is_started(world):
    start(None, None, None, None)
    start(None, "127.0.0.1:1234", 1, 0)
    assert (world.mock_calls, world.settings) == ([], {})


def test_the_flags_name_the_cluster(world):
    start(None, "[::1]:1234", 4, 3)
    world.join.assert_called_once_with(Address("[::1]", 1234), 4, 3)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ((None, "127.0.0.1", 2, 0), "-coordinator takes HOST:PORT"),
        ((None, "127.0.0.1:99999", 2, 0), "1 to 65535"),
        ((None, "127.0.0.1:1234", None, None), "needs -processes and -process_id"),
        ((None, "127.0.0.1:1234", 2, None), "together"),
        ((None, None, 2, 0), "together"),
        ((None, "127.0.0.1:1234", 2, 2), "from 0 to 1"),
        ((None, "127.0.0.1:1234", 0, 0), "at least 1"),
        (("127.0.0.1", "127.0.0.1:1234", None, None), "Leave out -coordinator"),
        (("", None, None, None), "-tpu takes HOST or HOST:PORT"),
        (("grpc://127.0.0.1", None, None, None), "takes HOST:PORT"),
        (("grpc://127.0.0.1:29000", None, 2, 0), "Leave out -processes"),
    ],
)
def test_bad_flags_are_refused(world, flags, message):
    with pytest.raises(UserError, match=message):
        start(*flags)
    assert world.mock_calls == []


def test_a_port_in_use_is_refused():
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(UserError, match="cannot listen"):
        real_join(Address("127.0.0.1", taken.getsockname()[1]), 2, 0)


def test_a_bad_time_limit_is_refused(monkeypatch):
    monkeypatch.setenv("RELOOM_CONNECT_TIMEOUT", "soon")
    with pytest.raises(UserError, match="RELOOM_CONNECT_TIMEOUT"):
        cluster.connect_seconds()


@pytest.mark.parametrize(("tasks", "calls"), [(8, [mock.call(Address("localhost", 61447), 8, 5, 1)]), (1, [])])
def test_slurm_is_detected(world, monkeypatch, tasks, calls):
    set_variables(monkeypatch, SLURM_JOB_ID=7, SLURM_STEP_NODELIST="localhost,other", SLURM_NTASKS=tasks)
    set_variables(monkeypatch, SLURM_PROCID=5, SLURM_LOCALID=1)
    start(None, None, None, None)
    assert world.join.mock_calls == calls


def test_with_no_tpu_it_gives_the_command_and_connects_to_nothing(world, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["train.py", "-tpu", "127.0.0.1", "-dir", "train"])
    with pytest.raises(UserError, match="no TPU") as refusal:
        start("127.0.0.1", None, None, None)
    assert "--worker=all --command='reloom train -tpu 127.0.0.1 -dir train'" in str(refusal.value)
    assert (world.mock_calls, world.settings) == ([], {})


def test_chips_without_their_runtime_say_what_to_install(chips, monkeypatch):
    monkeypatch.setattr(cloud_tpu_init, "get_tpu_library_path", lambda: None)
    with pytest.raises(UserError, match=r"pip install 'jax\[tpu\]"):
        start("127.0.0.1", None, None, None)


def test_a_single_vm_uses_its_own_chips(world, worker):
    worker(0, of=1)
    start("127.0.0.1", None, None, None)
    assert world.settings == {"jax_platforms": "tpu,cpu"}
    world.join.assert_not_called()
    world.devices.assert_called_once()


@pytest.mark.parametrize(
    ("address", "port"), [("127.0.0.1", int(cloud_tpu_cluster.coordinator_port)), ("127.0.0.1:9", 9)]
)
def test_a_slices_workers_find_their_count_and_rank(world, worker, address, port):
    worker(2, of=4)
    start(address, None, None, None)
    world.join.assert_called_once_with(Address("127.0.0.1", port), 4, 2)


def test_a_slice_on_kubernetes(world, chips, monkeypatch):
    set_variables(monkeypatch, TPU_WORKER_HOSTNAMES="127.0.0.1,127.0.0.2", TPU_WORKER_ID=1)
    start("127.0.0.1", None, None, None)
    world.join.assert_called_once_with(Address("127.0.0.1", 8482), 2, 1)


def test_a_slice_joins_up_without_the_flag(world, worker, monkeypatch):
    worker(1, of=2)
    monkeypatch.setattr(tpu, "is_default_backend", lambda: True)
    start(None, None, None, None)
    world.join.assert_called_once_with(Address("127.0.0.1", 8482), 2, 1)


def test_without_metadata_the_flags_can_give_the_place(world, worker):
    worker(1, of=2)
    world.get_metadata.side_effect = ConnectionError("no route")
    with pytest.raises(UserError, match="-processes and -process_id"):
        start("127.0.0.1", None, None, None)
    start("127.0.0.1", None, 2, 1)
    world.join.assert_called_once_with(Address("127.0.0.1", 8482), 2, 1)


def test_a_tpu_that_fails_to_start_is_never_replaced_by_the_cpu(world, worker):
    worker(0, of=1)
    world.devices.side_effect = RuntimeError("Unable to initialize backend 'tpu'")
    with pytest.raises(UserError, match="the TPU did not start"):
        start("127.0.0.1", None, None, None)


def test_pathways_is_configured_before_its_client_starts(world, monkeypatch):
    seen = {}
    monkeypatch.setitem(sys.modules, "pathwaysutils", mock.Mock(initialize=lambda: seen.update(world.settings)))
    start("grpc://127.0.0.1:29000", None, None, None)
    assert seen == {"jax_platforms": "proxy", "jax_backend_target": "grpc://127.0.0.1:29000"}
    assert seen.keys() <= jax.config.values.keys()
    world.devices.assert_called_once()


def test_pathways_failures_are_one_message(world, monkeypatch):
    monkeypatch.setitem(sys.modules, "pathwaysutils", None)
    with pytest.raises(UserError, match="pip install pathwaysutils"):
        start("grpc://127.0.0.1:29000", None, None, None)
    monkeypatch.setitem(sys.modules, "pathwaysutils", mock.Mock())
    world.devices.side_effect = RuntimeError("Unable to initialize backend 'proxy'")
    with pytest.raises(RunError, match="cannot use the Pathways proxy"):
        start("grpc://127.0.0.1:29000", None, None, None)
