import json
import signal
import socket

import jax
import pytest

from reloom.errors import UserError
from reloom.parallel import hosts
from reloom.store.checkpoints import Checkpoints
from reloom.store.run_folder import RunFolder
from tests.parallel.processes import free_address, launcher
from tests.parallel.scenarios import VALUES, sharded
from tests.store.samples import assert_identical, targets

SCENARIOS = ("-m", "tests.parallel.scenarios")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("hosts")


@pytest.fixture(scope="module")
def results(folder):
    """Two processes of two devices each, which find each other as the tasks of a Slurm job do."""
    host, port = free_address().split(":")
    job = {"SLURM_JOB_ID": "1", "SLURM_STEP_NODELIST": host, "SLURM_NTASKS": "2", "JAX_COORDINATOR_PORT": port}
    with launcher() as launch:
        tasks = [
            launch(*SCENARIOS, "cooperate", folder, devices=2, **job, SLURM_PROCID=i, SLURM_LOCALID=i) for i in "01"
        ]
        for task in tasks:
            task.assert_ends(0)
        return [json.loads(task.out) for task in tasks]


def test_one_host_needs_no_one():
    assert hosts.is_chief()
    assert hosts.exchange({"a": 1}) == [{"a": 1}]
    assert hosts.from_chief(lambda: 3) == 3
    with pytest.raises(UserError, match=r"^bad$"), hosts.chief_first():
        raise UserError("bad")


@pytest.mark.integration
def test_each_task_finds_its_place(results):
    assert [host["place"] for host in results] == [[0, 2, 4], [1, 2, 4]]


@pytest.mark.integration
def test_each_host_reads_only_its_own_rows(results):
    assert [host["rows_read"] for host in results] == [[0, 1, 2, 3], [4, 5, 6, 7]]


def test_the_others_wait_for_the_chief(results):
    assert [host["order_of_work"] for host in results] == [True, True]


def test_one_hosts_error_reaches_all(results):
    assert [host["chief_fails"] for host in results] == [
        "UserError: line 3 is bad",
        "UserError: on host 0: line 3 is bad",
    ]
    assert [host["other_fails"] for host in results] == [
        "UserError: on host 1: line 3 is bad",
        "UserError: line 3 is bad",
    ]


def test_hosts_that_disagree_say_how(results):
    for host in results:
        assert host["agreement"] is None
        assert "UserError: the hosts disagree:\n  seed: 0 on host 0, 1 on host 1\nRun" in host["disagreement"]


def test_a_folder_that_is_not_shared_is_refused(results):
    assert all("UserError: the hosts do not share the run folder" in host["unshared_folder"] for host in results)


def test_damage_to_one_hosts_shards_sends_all_back_a_step(results):
    assert [host["sharded_checkpoints"] for host in results] == [1, 1]


@pytest.mark.parametrize("full", [0, 1])
def test_a_background_save_that_fails_on_one_host_fails_on_all(results, full):
    for host in results:
        message, resumed_step = host[f"full_disk_{full}"]
        assert "could not save step 2" in message and "the disk is full" in message
        assert resumed_step == 1


def test_one_process_resumes_what_two_saved(results, folder):
    run = RunFolder(folder / "run")
    expected = {"weights.w": sharded(VALUES, None, "x"), "optimizer.count": jax.numpy.int32(1)}
    frozen = {"base": sharded(-VALUES)}
    restored = Checkpoints(run).restore_latest(targets(expected), targets(frozen))
    assert_identical(restored.arrays | restored.frozen, expected | frozen)
    assert run.metrics.read() == [{"step": 1, "host": 0}, {"step": 2, "host": 0}]


@pytest.mark.parametrize("process_id", [0, 1])
@pytest.mark.integration
def test_waiting_for_others_who_never_come_ends_with_a_message(launch, tmp_path, process_id):
    lonely = launch(*SCENARIOS, "cooperate", tmp_path, free_address(), process_id, RELOOM_CONNECT_TIMEOUT="1")
    lonely.assert_ends(1, "did not all meet at the coordinator")


@pytest.mark.integration
def test_a_coordinator_that_accepts_but_never_answers(launch, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        address = f"127.0.0.1:{silent.getsockname()[1]}"
        launch(*SCENARIOS, "cooperate", tmp_path, address, 1, RELOOM_CONNECT_TIMEOUT="2").assert_ends(1, "within 2 s")


@pytest.mark.integration
def test_a_host_that_stops_early_does_not_leave_the_others_waiting(launch, tmp_path):
    address = free_address()
    chief, other = (launch(*SCENARIOS, "leave_early", tmp_path, address, i) for i in (0, 1))
    other.assert_ends(2, "no such file")
    chief.assert_ends(1, "host 1 has stopped")


@pytest.mark.integration
@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
@pytest.mark.parametrize("lost", [0, 1])
def test_a_lost_peer_ends_the_run_with_a_message(launch, tmp_path, lost, fate):
    address = free_address()
    pair = [launch(*SCENARIOS, "step_forever", tmp_path, address, i, RELOOM_PEER_TIMEOUT="4") for i in (0, 1)]
    pair[lost].wait_until(lambda: pair[lost].out)
    pair[lost].popen.send_signal(fate)
    pair[1 - lost].assert_ends(1, "another host of this run was lost")
