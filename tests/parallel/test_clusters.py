"""The real command on two processes."""

import json
import re
import shutil
from unittest import mock

import jax
import pytest

from reloom.cli.main import main
from reloom.parallel.sharding import make_mesh
from tests.faults.training import RELOOM, cluster_flags, last_reported_step, saved_steps
from tests.parallel.processes import launcher
from tests.runs import PAIRS, read_metrics, tiny_arguments

pytestmark = pytest.mark.integration

MODELS = ["reformer", "gpt2"]
# For two processes: the devices in each, the mesh, and whose checkpoint they resume.
LAYOUTS = {"2x1": (1, "mesh.fsdp = 2", "1x1", "reformer"), "2x2": (2, "mesh.tensor = 2", "2x1", "gpt2")}


def on_one_device(command):
    with mock.patch("reloom.training.plan.make_mesh", lambda *_: make_mesh(devices=jax.devices()[:1])):
        return main(command)


def run_on_two_hosts(commands_by_host, scratch, devices):
    """Returns each host's exit statuses and messages. Only its first command needs the flags that join them."""
    with launcher() as launch:
        hosts = []
        for host, ((first, *rest), flags) in enumerate(zip(commands_by_host, cluster_flags(), strict=True)):
            variables = {"MOCK_BUCKET": str(scratch), "RELOOM_CACHE": str(scratch / f"cache-{host}")}
            commands = json.dumps([first + flags, *rest])
            hosts.append(launch("-m", "tests.parallel.commands", commands, devices=devices, **variables))
        for host in hosts:
            host.assert_ends(0)
        return [(json.loads(host.out), host.err) for host in hosts]


def arguments(folder, model, mesh=""):
    return tiny_arguments(folder, model, "-checkpoint_every", 2, gin=mesh)


def endless(folder, *flags):
    forever = ("-steps", 10**6, "-eval_every", 10**6)
    return tiny_arguments(folder, "gpt2", *forever, *flags, gin="mesh.fsdp = 2\nsizes.n_layers = 1")


def mismatches(folder):
    """Three commands for each host, in which host 1 has another seed, other data and another folder."""
    usual = tiny_arguments(folder)
    other_data = tiny_arguments(folder.with_name("other"), "gpt2", "-dir", folder, pairs=PAIRS[1:])
    return [usual] * 3, [[*usual, "-seed", "1"], other_data, [*usual, "-dir", str(folder.with_name("elsewhere"))]]


def halfway(finished, folder):
    shutil.copytree(finished, folder)
    shutil.rmtree(folder / "checkpoints" / "4")
    return folder


def losses(folder):
    lines = read_metrics(folder)
    return [*(line["train_loss"] for line in lines), lines[-1]["val_loss"], lines[-1]["val_bits_per_byte"]]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    return tmp_path_factory.mktemp("layouts") / "objects"  # Where the mocked bucket keeps its files.


@pytest.fixture(scope="module")
def outcomes(runs):
    """Starting a process takes longer than these runs, so each pair of processes does all that its layout needs."""
    assert [on_one_device(arguments(runs / "1x1" / model, model)) for model in MODELS] == [0, 0]
    outcomes = {}
    for layout, (devices, mesh, origin, resumed) in LAYOUTS.items():
        commands = [arguments(runs / layout / model, model, mesh) for model in MODELS]
        if layout == "2x1":
            commands[-1] += ["-dir", f"gs://{layout}/{MODELS[-1]}"]
        commands.append(arguments(halfway(runs / origin / resumed, runs / layout / "resumed"), resumed, mesh))
        extras = mismatches(runs / "mismatched") if layout == "2x1" else ([], [])
        outcomes[layout] = run_on_two_hosts([commands + extra for extra in extras], runs.parent, devices)
        for statuses, messages in outcomes[layout]:
            assert statuses[: len(commands)] == [0] * len(commands), messages
    return outcomes


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_losses_of_one_device(runs, outcomes, layout, model):
    assert losses(runs / layout / model) == pytest.approx(losses(runs / "1x1" / model), abs=1e-4)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_two_processes_resume_a_checkpoint_of_another_layout(runs, outcomes, layout):
    (_, messages), model = outcomes[layout][0], LAYOUTS[layout][-1]
    assert "Resuming from step 2" in messages
    assert losses(runs / layout / "resumed") == pytest.approx(losses(runs / "1x1" / model), abs=1e-4)


@pytest.mark.parametrize(
    ("train", "mesh"), [(on_one_device, ""), (main, "mesh.fsdp = 4\nmesh.tensor = 1")], ids=["1x1", "1x4"]
)
def test_one_process_resumes_a_checkpoint_of_two(runs, outcomes, tmp_path, capsys, train, mesh):
    assert train(arguments(halfway(runs / "2x2" / "gpt2", tmp_path / "run"), "gpt2", mesh)) == 0
    assert "Resuming from step 2" in capsys.readouterr().err
    assert losses(tmp_path / "run") == pytest.approx(losses(runs / "1x1" / "gpt2"), abs=1e-4)


def test_hosts_that_do_not_match_stop_at_the_start(runs, outcomes):
    for statuses, messages in outcomes["2x1"]:
        assert statuses[-3:] == [2, 2, 2]
        assert "run.seed: 0 on host 0, 1 on host 1" in messages
        assert re.search("training data: 40 examples.* on host 0, 39 examples", messages)
        assert "do not share the run folder" in messages
    assert saved_steps(runs / "mismatched") == []


def test_sigterm_to_one_host_saves_all_at_one_step(launch, tmp_path):
    run = tmp_path / "run"
    command = endless(run, "-checkpoint_every", 10**6, "-json")
    chief, other = (launch(*RELOOM, *command, *flags) for flags in cluster_flags())
    chief.wait_until(lambda: last_reported_step(run) >= 3)
    other.popen.terminate()
    chief.assert_ends(143, "To resume: reloom train -dir")
    other.assert_ends(143)
    assert saved_steps(run) == [last_reported_step(run)] == [json.loads(chief.out)["step"]]
    assert other.out == ""
    assert main([*command, "-steps", str(saved_steps(run)[0] + 1)]) == 0


def test_a_lost_host_ends_the_run_and_keeps_its_checkpoints(launch, tmp_path):
    run = tmp_path / "run"
    command = endless(run, "-checkpoint_every", 5)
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
