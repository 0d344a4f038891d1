"""`-dry_run -topology`. But for the last test, CPU devices stand in for libtpu's."""

import importlib.util
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import types

import jax
import pytest

import reloom
from reloom.cli.main import main
from reloom.compat.mosaic import MosaicError
from reloom.config.layering import load_config
from reloom.errors import RunError, UserError
from reloom.parallel.topology import Target
from reloom.training.dry_run import dry_run
from reloom.training.memory import require_fit
from tests.runs import tiny_arguments
from tests.tiny import plan_of

ONE_LAYER = "sizes.n_layers = 1\n"
LLAMA = {
    "model_type": "llama", "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "vocab_size": 256,
    "num_attention_heads": 2, "max_position_embeddings": 32, "torch_dtype": "bfloat16",
}  # fmt: skip


@pytest.fixture
def requests(monkeypatch):
    """What libtpu would have been asked, and the environment that it would have seen."""
    seen = []

    def describe(name, platform, **options):
        seen.append({"name": name, "platform": platform, "environment": dict(os.environ), **options})
        return types.SimpleNamespace(devices=jax.devices())

    monkeypatch.setattr("reloom.parallel.topology._has_compiler", lambda: True)
    monkeypatch.setattr("reloom.parallel.topology.topologies.get_topology_desc", describe)
    return seen


def arguments(folder, *flags, gin=""):
    return tiny_arguments(folder / "run", "gpt2", *flags, gin=ONE_LAYER + gin)


def test_the_step_is_compiled_for_the_slice(requests, tmp_path, capsys, monkeypatch):
    monkeypatch.delenv("TPU_SKIP_MDS_QUERY")
    monkeypatch.setenv("ENABLE_RUNTIME_UPTIME_TELEMETRY", "1")
    assert main(arguments(tmp_path, "-dry_run", "-topology", "v4-8", gin="mesh.fsdp = -1")) == 0
    printed = capsys.readouterr().out
    assert "(fsdp 4)" in printed and re.search(r"all-gather [\d.]+ MB", printed)
    assert "That fits v4-8, whose chips have 33.02 GB each." in printed
    environment = requests[0].pop("environment")
    options = dict(chip_config_name="megacore", chips_per_host_bounds=(2, 2, 1), wrap=(False,) * 3, num_slices=1)
    assert requests == [dict(name="v4:2x2x1", platform="tpu", **options)]
    assert (environment["TPU_SKIP_MDS_QUERY"], environment["TPU_WORKER_HOSTNAMES"]) == ("1", "localhost")
    assert "ENABLE_RUNTIME_UPTIME_TELEMETRY" not in environment and "TPU_WORKER_HOSTNAMES" not in os.environ
    assert not (tmp_path / "run").exists()


def test_a_fine_tune_is_sized_from_config_json_alone(requests, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA))
    sizes = reloom.train(tmp_path / "run", init_from=tmp_path, dry_run=True, topology="v5e-4").metrics
    assert "run.frozen_dtype = 'bfloat16'" in sizes["config"] and "lora.rank = 16" in sizes["config"]
    assert sizes["flops_per_step"] == 4 * 32 * sizes["flops_per_token"]
    assert sizes["collective_bytes"]["all-reduce"] > 0 and sizes["step_bytes"] < sizes["chip_bytes"]


def test_the_settings_that_a_refusal_names_fit(tmp_path):
    flags = arguments(tmp_path, gin="run.batch_size = 16")
    file = flags[flags.index("-config") + 1]
    needed = dry_run(load_config(file))["step_bytes"]
    small = Target("a small slice", jax.devices(), needed * 3 // 4)
    with pytest.raises(UserError, match="does not fit") as refusal:
        dry_run(load_config(file), target=small)
    bindings = shlex.split(str(refusal.value).rpartition(" with ")[2])[1::2]
    assert dry_run(load_config(file, bindings), target=small)["step_bytes"] <= small.memory_bytes


@pytest.mark.parametrize(
    ("message", "error", "tries", "ending"),
    [
        ("RESOURCE_EXHAUSTED: Ran out of memory on HBM", UserError, 5, "recompute.mlp was not enough"),
        ("RESOURCE_EXHAUSTED: Ran out of memory in memory space vmem.", RunError, 1, "does not compile"),
        ("INTERNAL: Mosaic failed to compile TPU kernel", RunError, 1, "Try -gin .run.attention_kernel = 'portable'"),
    ],
)
def test_the_compilers_own_refusals_are_told_apart(message, error, tries, ending, monkeypatch):
    tried = []

    def refuse(trainer):
        tried.append((trainer.mesh.shape["fsdp"], trainer.step.accumulate))
        raise (MosaicError if "Mosaic" in message else jax.errors.JaxRuntimeError)(f"{message}\nA long report")

    monkeypatch.setattr("reloom.training.memory.step_bytes", refuse)
    plan = plan_of(load_config("gpt2", ["run.batch_size = 48"]), 300)
    with pytest.raises(error, match=ending) as refusal:
        require_fit(plan, Target("v5e-4", jax.devices(), 2 * plan.trainer.state_bytes()))
    assert tried == [(1, 1), (4, 1), (4, 4), (4, 12), (4, 12)][:tries]
    assert message in str(refusal.value) and "long report" not in str(refusal.value)


@pytest.mark.parametrize(
    ("flags", "remedy"),
    [
        ([], "Add -dry_run"),
        (["-dry_run", "-tpu", "127.0.0.1"], "Leave out -tpu"),
        (["-dry_run"], "pip install 'jax[tpu]=="),
    ],
)
def test_misuse_is_refused(flags, remedy, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("reloom.parallel.topology._has_compiler", lambda: False)
    assert main(arguments(tmp_path, "-topology", "v5e-8", *flags)) == 2
    assert remedy in capsys.readouterr().err


def test_a_process_that_gave_up_its_accelerators_does_not_train(requests, tmp_path, capsys, monkeypatch):
    jax.devices()
    monkeypatch.setattr("reloom.parallel.topology._has_left_accelerators", False)
    jax.config.update("jax_platforms", None)
    assert main(arguments(tmp_path, "-dry_run", "-topology", "v5e-4", gin="mesh.fsdp = 3")) == 2
    assert jax.config.values["jax_platforms"] == "cpu"
    assert main(arguments(tmp_path)) == 2
    assert "Train in a new process" in capsys.readouterr().err


@pytest.mark.exhaustive
@pytest.mark.parametrize(("topology", "devices"), [("v5e-8", 8), ("2xv5p-8", 8)])
def test_the_tpus_compiler_compiles_the_step(topology, devices, tmp_path):
    if not importlib.util.find_spec("libtpu"):
        pytest.skip("libtpu is not installed")
    if not shutil.which("unshare") or subprocess.run(["unshare", "-n", "true"], capture_output=True).returncode:
        pytest.skip("libtpu is loaded only in an empty network namespace, and none can be made")
    flags = arguments(tmp_path, "-dry_run", "-json", "-topology", topology, "-batch_size", 8, gin="mesh.fsdp = -1")
    done = subprocess.run(["unshare", "-n", sys.executable, "-m", "reloom", *flags], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    sizes = json.loads(done.stdout)
    assert sizes["devices"] == devices and "TPU" in sizes["layout"] and sizes["layout"].endswith("bfloat16")
    assert sizes["collective_bytes"] and sizes["state_bytes"] < sizes["step_bytes"] < sizes["chip_bytes"]
