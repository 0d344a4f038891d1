"""Start-up against mocks of the chips, the metadata server, the Pathways client and the meeting itself."""

import os
import socket
import sys
from unittest import mock

import jax
import pytest
from jax._src import cloud_tpu_init, hardware_utils
from jax._src.clusters import cloud_tpu_cluster

from reloom import compile_cache
from reloom.compat import jax_clusters
from reloom.errors import RunError, UserError
from reloom.generation.generator import load_for_generation
from reloom.parallel import cluster, startup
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
    world.join.assert_called_once_with(Address("[::1]", 1234), 4, 3, None)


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


def test_the_users_choice_of_gpus_is_left_to_jax(world, monkeypatch):
    set_variables(monkeypatch, SLURM_JOB_ID=7, SLURM_STEP_NODELIST="localhost", SLURM_NTASKS=2, SLURM_PROCID=1)
    set_variables(monkeypatch, SLURM_LOCALID=1, JAX_LOCAL_DEVICE_IDS="2,3")
    start(None, None, None, None)
    world.join.assert_called_once_with(Address("localhost", 61447), 2, 1, None)


def test_open_mpi_is_detected_even_inside_a_slurm_job(world, monkeypatch):
    set_variables(monkeypatch, SLURM_JOB_ID=7, SLURM_STEP_NODELIST="other", SLURM_NTASKS=2, SLURM_PROCID=0)
    set_variables(monkeypatch, SLURM_LOCALID=0, OMPI_MCA_orte_hnp_uri="12288.0;tcp://127.0.0.1:34911")
    set_variables(monkeypatch, OMPI_COMM_WORLD_SIZE=8, OMPI_COMM_WORLD_RANK=5, OMPI_COMM_WORLD_LOCAL_RANK=1)
    start(None, None, None, None)
    world.join.assert_called_once_with(Address("127.0.0.1", 61443), 8, 5, 1)


def test_open_mpi_5_needs_only_the_coordinator(world, monkeypatch):
    set_variables(monkeypatch, OMPI_COMM_WORLD_SIZE=8, OMPI_COMM_WORLD_RANK=5, OMPI_COMM_WORLD_LOCAL_RANK=1)
    with pytest.raises(UserError, match="-coordinator HOST:PORT"):
        start(None, None, None, None)
    start(None, "127.0.0.1:1234", None, None)
    world.join.assert_called_once_with(Address("127.0.0.1", 1234), 8, 5, 1)


@pytest.mark.parametrize(
    ("backend", "chosen", "is_off"), [("gpu", None, True), ("gpu", "shared", False), ("cpu", None, False)]
)
def test_gpu_hosts_keep_compiled_programs_only_in_a_chosen_folder(world, monkeypatch, backend, chosen, is_off):
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", chosen or str(compile_cache._own_folder()))
    monkeypatch.setattr(jax, "default_backend", lambda: backend)
    start(None, "127.0.0.1:1234", 2, 1)
    assert world.settings == ({"jax_enable_compilation_cache": False} if is_off else {})


def test_a_failed_collective_is_reported_with_its_cause(monkeypatch):
    monkeypatch.setattr(cluster, "_give_up", sys.exit)
    error = jax.errors.JaxRuntimeError("INTERNAL: NCCL operation failed: no socket interface found")
    with pytest.raises(SystemExit, match=r"checkpoint is intact.*no socket interface found"):
        cluster._leave_at_once(type(error), error, None)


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


@pytest.mark.parametrize(
    ("multislice", "expected"),
    [
        ({}, (Address("127.0.0.1", 8482), 2, 1)),
        (
            {"MEGASCALE_NUM_SLICES": 3, "MEGASCALE_SLICE_ID": 2, "MEGASCALE_COORDINATOR_ADDRESS": "127.0.0.9:8080"},
            (Address("127.0.0.9", 8482), 6, 5),
        ),
    ],
)
def test_told_to_skip_the_metadata_it_reads_only_the_environment(world, chips, monkeypatch, multislice, expected):
    set_variables(monkeypatch, TPU_WORKER_HOSTNAMES="127.0.0.1,127.0.0.2", TPU_WORKER_ID=1, **multislice)
    before = dict(os.environ)
    startup._start_on_chips(None, None, None)
    world.join.assert_called_once_with(*expected)
    world.get_metadata.assert_not_called()
    assert os.environ == before


@pytest.mark.parametrize(
    ("workers", "variables", "has_started", "uses_cpu"),
    [
        (2, {}, False, True),
        (1, {}, False, False),
        (2, {}, True, False),
        (2, {"TPU_PROCESS_BOUNDS": "1,1,1"}, False, False),
    ],
)
def test_one_worker_of_a_slice_generates_on_its_cpu(
    world, worker, monkeypatch, caplog, workers, variables, has_started, uses_cpu
):
    worker(0, of=workers)
    set_variables(monkeypatch, **variables)
    monkeypatch.setattr(startup, "_is_tpu_by_default", lambda: True)
    monkeypatch.setattr(jax_clusters, "has_chosen_devices", lambda: has_started)
    monkeypatch.setattr(jax, "local_devices", sys.exit)  # Where a slice would wait for its other workers.
    with pytest.raises(SystemExit):
        load_for_generation("run")
    assert world.settings == ({"jax_platforms": "cpu"} if uses_cpu else {})
    assert ("using the CPU" in caplog.text) == uses_cpu


def test_a_slice_joins_up_without_the_flag(world, worker, monkeypatch):
    worker(1, of=2)
    monkeypatch.setattr(startup, "_is_tpu_by_default", lambda: True)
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


def test_pathways_own_checkpoints_are_refused_before_it_starts(world, monkeypatch):
    monkeypatch.setenv("ENABLE_PATHWAYS_PERSISTENCE", "1")
    with pytest.raises(UserError, match=r"ENABLE_PATHWAYS_PERSISTENCE.*Unset it"):
        start("grpc://127.0.0.1:29000", None, None, None)
    assert (world.mock_calls, world.settings) == ([], {})


def test_pathways_failures_are_one_message(world, monkeypatch):
    monkeypatch.setitem(sys.modules, "pathwaysutils", None)
    with pytest.raises(UserError, match="pip install pathwaysutils"):
        start("grpc://127.0.0.1:29000", None, None, None)
    monkeypatch.setitem(sys.modules, "pathwaysutils", mock.Mock())
    world.devices.side_effect = RuntimeError("Unable to initialize backend 'proxy'")
    with pytest.raises(RunError, match="cannot use the Pathways proxy"):
        start("grpc://127.0.0.1:29000", None, None, None)
