"""The real command on two processes."""

import json
import shutil

import pytest

from reloom.cli.main import main
from tests.faults.training import RELOOM, cluster_flags, last_reported_step, saved_steps
from tests.parallel.processes import launcher
from tests.runs import PAIRS, read_metrics, tiny_arguments

pytestmark = pytest.mark.integration

MODELS = ["reformer", "relm", "gpt2"]
# Processes, devices in each, and the mesh.
LAYOUTS = {"1x1": (1, 1, ""), "2x1": (2, 1, "mesh.fsdp = 2"), "2x2": (2, 2, "mesh.tensor = 2")}
RESUMES = {"2x1": ("1x1", "reformer"), "2x2": ("2x1", "gpt2")}
FOREVER = ("-steps", 10**6, "-eval_every", 10**6)


@pytest.fixture
def launch():
    with launcher() as launch:
        yield launch


def run_commands(launch, commands_by_host, scratch, devices=1):
    """Returns the finished processes. Only each one's first command needs the flags that join them."""
    flags = cluster_flags(len(commands_by_host))
    processes = []
    for host, (first, *rest) in enumerate(commands_by_host):
        variables = {"MOCK_BUCKET": str(scratch), "RELOOM_CACHE": str(scratch / f"cache-{host}")}
        commands = json.dumps([first + flags[host], *rest])
        processes.append(launch("-m", "tests.parallel.commands", commands, devices=devices, **variables))
    for process in processes:
        process.assert_ends(0)
    return processes


def arguments(folder, model, mesh=""):
    return tiny_arguments(folder, model, "-checkpoint_every", 2, gin=mesh)


def halfway(finished, folder):
    shutil.copytree(finished, folder)
    shutil.rmtree(folder / "checkpoints" / "4")
    return folder


def losses(folder):
    lines = read_metrics(folder)
    return [*(line["train_loss"] for line in lines), lines[-1]["val_loss"], lines[-1]["val_bits_per_byte"]]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    root = tmp_path_factory.mktemp("layouts") / "objects"  # Where the mocked bucket keeps its files.
    for layout, (processes, devices, mesh) in LAYOUTS.items():
        commands = [arguments(root / layout / model, model, mesh) for model in MODELS]
        if layout == "2x1":
            commands[-1] += ["-dir", f"gs://{layout}/{MODELS[-1]}"]
        if layout in RESUMES:
            origin, model = RESUMES[layout]
            commands.append(arguments(halfway(root / origin / model, root / layout / "resumed"), model, mesh))
        with launcher() as launch:
            hosts = run_commands(launch, [commands] * processes, root.parent, devices)
            assert all(json.loads(host.out) == [0] * len(commands) for host in hosts), hosts[0].err
            assert ("Resuming from step 2" in hosts[0].err) == (layout in RESUMES)
    return root


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("layout", ["2x1", "2x2"])
def test_every_layout_gives_the_losses_of_one_device(runs, layout, model):
    assert losses(runs / layout / model) == pytest.approx(losses(runs / "1x1" / model), abs=1e-4)


@pytest.mark.parametrize("layout", RESUMES)
def test_two_processes_resume_a_checkpoint_of_another_layout(runs, layout):
    _, model = RESUMES[layout]
    assert losses(runs / layout / "resumed") == pytest.approx(losses(runs / "1x1" / model), abs=1e-4)


def test_one_process_resumes_a_checkpoint_of_two(runs, tmp_path, capsys):
    assert main(arguments(halfway(runs / "2x2" / "relm", tmp_path / "run"), "relm", "mesh.fsdp = 4")) == 0
    assert "Resuming from step 2" in capsys.readouterr().err
    assert losses(tmp_path / "run") == pytest.approx(losses(runs / "1x1" / "relm"), abs=1e-4)


def test_hosts_that_do_not_match_stop_at_the_start(launch, tmp_path):
    run = tmp_path / "run"
    usual = tiny_arguments(run)
    other_data = tiny_arguments(tmp_path / "other", "gpt2", "-dir", run, pairs=PAIRS[1:])
    odd = [[*usual, "-seed", "1"], other_data, [*usual, "-dir", str(tmp_path / "elsewhere")]]
    for host in run_commands(launch, [[usual] * 3, odd], tmp_path):
        assert json.loads(host.out) == [2, 2, 2]
        assert "run.seed: 0 on host 0, 1 on host 1" in host.err
        assert "training data: 40 examples" in host.err
        assert "do not share the run folder" in host.err
    assert saved_steps(run) == []


def test_sigterm_to_one_host_saves_all_at_one_step(launch, tmp_path):
    run = tmp_path / "run"
    command = tiny_arguments(run, "gpt2", *FOREVER, "-checkpoint_every", 10**6, "-json", gin="mesh.fsdp = 2")
    chief, other = (launch(*RELOOM, *command, *flags) for flags in cluster_flags())
    chief.wait_until(lambda: last_reported_step(run) >= 3)
    other.popen.terminate()
    chief.assert_ends(143, "The same command resumes")
    other.assert_ends(143)
    assert saved_steps(run) == [last_reported_step(run)] == [json.loads(chief.out)["step"]]
    assert other.out == ""
    assert main([*command, "-steps", str(saved_steps(run)[0] + 1)]) == 0


def test_a_lost_host_ends_the_run_and_keeps_its_checkpoints(launch, tmp_path):
    run = tmp_path / "run"
    command = tiny_arguments(run, "gpt2", *FOREVER, "-checkpoint_every", 5, gin="mesh.fsdp = 2")
    hosts = [launch(*RELOOM, *command, *flags, RELOOM_PEER_TIMEOUT="10") for flags in cluster_flags()]
    hosts[0].wait_until(lambda: saved_steps(run))
    hosts[1].popen.kill()
    hosts[0].assert_ends(1, "another host of this run was lost")
    last = saved_steps(run)[-1]
    assert main([*command, "-steps", str(last + 1)]) == 0
    assert [line["step"] for line in read_metrics(run)] == list(range(1, last + 2))


def test_with_no_tpu_the_command_exits_at_once_and_creates_nothing(launch, tmp_path):
    launch(*RELOOM, "train", "-tpu", "127.0.0.1", cwd=tmp_path).assert_ends(2, "gcloud compute tpus tpu-vm ssh")
    assert list(tmp_path.iterdir()) == []
