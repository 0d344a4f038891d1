"""`-precision` and `-quantize` through the commands, from a tiny Llama."""

import json
import re
import shlex
import shutil
from unittest import mock

import jax
import numpy as np
import pytest

import reloom
from reloom.cli.main import main
from reloom.config.layering import load_config
from reloom.deferred import Deferred
from reloom.errors import UserError
from reloom.formats import checking, exporting
from reloom.kernels import precision
from reloom.layers.rounding import Rounded
from reloom.parallel.topology import Target
from reloom.store import bundle, checkpoints
from reloom.store.loading import load_model, open_model, read_weights
from reloom.store.run_folder import RunFolder
from reloom.training import memory
from reloom.training.plan import make_plan, mesh_for
from reloom.training.resolving import resolve
from tests.faults.test_memory import limit  # noqa: F401
from tests.runs import tiny_arguments, train_tiny
from tests.store.test_fixtures import FIXTURES
from tests.training.test_finetuning import tune

pytestmark = pytest.mark.integration

KERNEL = "blocks.3.mlp.down.kernel"


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return train_tiny(tmp_path_factory.mktemp("source") / "run", "llama", "-steps", 1, gin="sizes.n_layers = 4")


@pytest.fixture(scope="module")
def tuned(source):
    with mock.patch.object(checkpoints, "_PART_BYTES", 20_000):
        flags = "-steps", 4, "-checkpoint_every", 2, "-quantize", "int4", "-gin", "run.samples = 1"
        assert tune(source, source.with_name("tuned"), *flags) == 0
    return source.with_name("tuned")


@pytest.fixture
def as_if_large(monkeypatch):
    for module in (bundle, checkpoints, checking, exporting):
        monkeypatch.setattr(module, "MOST_READ_AT_ONCE", 0)
    monkeypatch.setattr(checkpoints, "_PART_BYTES", 20_000)


def test_auto_is_measured_once_and_only_for_a_wide_model(tmp_path, monkeypatch):
    monkeypatch.delenv("RELOOM_PRECISION")
    monkeypatch.setenv("RELOOM_CACHE", str(tmp_path))
    assert 0.01 < precision.bfloat16_speedup(decodes=False) < 100
    monkeypatch.setattr(precision, "bfloat16_speedup", measure := mock.Mock(side_effect=[3.0, 1.1]))
    choices = [precision.fastest_precision(*asked) for asked in [(128,), (256,), (4096,), (256, True)]]
    assert choices == ["float32", "bfloat16", "bfloat16", "float32"] and measure.call_count == 2


def test_a_run_keeps_the_precision_that_it_began_with(source, tmp_path, monkeypatch):
    monkeypatch.setenv("RELOOM_PRECISION", "bfloat16")
    run = train_tiny(tmp_path / "run", "llama", "-steps", 1)
    narrow, exact = reloom.load(run), reloom.load(run, precision="float32")
    assert isinstance(narrow.loaded.weights["tokens.embedding"], Rounded)
    assert narrow.score("a", "b").loss == pytest.approx(exact.score("a", "b").loss, abs=0.01)
    narrow.export(tmp_path / "bundle")
    assert reloom.load(tmp_path / "bundle").loaded.precision == "bfloat16"
    exported = read_weights(tmp_path / "bundle").weights
    assert all(np.array_equal(x, exported[name]) for name, x in read_weights(run).weights.items())
    older = [FIXTURES / version / name for version in ("version_1", "version_2") for name in ("run", "bundle")]
    assert {reloom.load(path).loaded.precision for path in (source, *older)} == {"float32"}

    monkeypatch.setenv("RELOOM_PRECISION", "float32")  # Another machine.
    assert main(tiny_arguments(run, "llama", "-steps", 2, "-precision", "auto")) == 0
    assert RunFolder(run).read_spec().run.precision == "bfloat16" and reloom.load(run).loaded.precision == "float32"


def test_quantised_adapters_learn_and_resume_exactly(tuned, tmp_path):
    assert len(list((tuned / "checkpoints" / "frozen").iterdir())) > 2
    shutil.rmtree(shutil.copytree(tuned, tmp_path / "cut") / "checkpoints" / "4")
    assert main(["train", "-dir", str(tmp_path / "cut"), "-gin", "run.samples = 0"]) == 0
    whole, cut = (read_weights(run, "latest").weights for run in (tuned, tmp_path / "cut"))
    assert all(np.array_equal(whole[name], cut[name]) for name in whole) and whole["blocks.0.mlp.down.lora_b"].any()
    assert main(["train", "-dir", str(tmp_path / "cut"), "-steps", "6", "-quantize", "int8"]) == 2


@pytest.mark.parametrize("form", ["bundle", "huggingface", "peft"])
@pytest.mark.exhaustive_but("bundle")
def test_exports_merge_into_the_original_weights_one_at_a_time(form, source, tuned, tmp_path, as_if_large):
    assert isinstance(read_weights(tuned).weights[KERNEL], Deferred)
    out = tmp_path / "bundle"
    assert main(["export", "-dir", str(tuned), "-format", form, "-out", str(tmp_path / form)]) == 0
    assert form == "bundle" or main(["import", "-from", str(tmp_path / form), "-dir", str(out)]) == 0
    adapter = open_model(tuned).adapter
    a, b = (adapter.weights[f"blocks.3.mlp.down.lora_{factor}"] for factor in "ab")
    expected = np.asarray(read_weights(source).weights[KERNEL]) + adapter.config.scale * a @ b
    assert isinstance(read_weights(out).weights[KERNEL], Deferred)
    np.testing.assert_allclose(load_model(out).weights[KERNEL], expected, atol=1e-6)


def test_a_damaged_part_of_the_original_weights_is_named(tuned, tmp_path, capsys):
    shutil.rmtree(shutil.copytree(tuned, tmp_path / "run") / "checkpoints" / "frozen" / "2")
    assert main(["generate", "-dir", str(tmp_path / "run"), "-prompt", "a"]) == 2
    assert re.search("the frozen weights in .* are damaged", capsys.readouterr().err)


def test_evaluate_says_what_the_rounding_cost(source, capsys):
    figures = {}
    for kind in (None, "int8", "int4"):
        assert main(["evaluate", "-dir", str(source), "-json", *["-quantize", kind] * bool(kind)]) == 0
        figures[kind] = json.loads(capsys.readouterr().out)
    assert "kl_divergence" not in figures[None]
    assert figures["int8"]["kl_divergence"] < figures["int4"]["kl_divergence"] < 0.05
    assert 0 < abs(figures["int8"]["loss"] - figures[None]["loss"]) < 0.01


def test_a_refusal_for_memory_names_what_fits(source, limit, as_if_large, tmp_path, capsys):  # noqa: F811
    limit(int(0.9 * sum(x.size * 4 for x in read_weights(source).weights.values())))
    command = ["generate", "-dir", str(source), "-prompt", "a", "-max_tokens", "2"]
    assert main(command) == 2
    assert main([*command, *shlex.split(re.search(r"With (-quantize \w+)", capsys.readouterr().err)[1])]) == 0
    assert "KL divergence" in capsys.readouterr().err


@pytest.mark.parametrize(("spare", "kind"), [(0, "int8"), (-1, "int4")])
def test_a_refusal_to_train_names_what_fits(spare, kind, source, monkeypatch):
    def plan(*bindings):
        spec = resolve(load_config(None, bindings, {"run.init_from": str(source)}), devices=devices).spec
        return make_plan(spec, mesh=mesh_for(spec.mesh, devices))

    devices = jax.devices()[:1]
    monkeypatch.setattr(memory, "step_bytes", lambda trainer: trainer.state_bytes())
    room = plan("run.quantize = 'int8'").trainer.state_bytes() + spare
    with pytest.raises(UserError, match=f"with -quantize {kind}$"):
        memory.require_fit(plan(), Target("a laptop", devices, room))


def test_what_cannot_be_quantised_is_refused(tmp_path, capsys):
    assert main(tiny_arguments(tmp_path / "run", "llama", "-quantize", "int8")) == 2
    assert "no adapters" in capsys.readouterr().err
    with pytest.raises(UserError, match="int8"):
        reloom.load(FIXTURES / "version_2" / "bundle", quantize="q8_0")
