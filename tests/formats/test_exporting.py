"""What every format promises: where it writes, what it replaces, and that it checks itself."""

import json
import sys
from types import SimpleNamespace

import pytest
import safetensors.numpy

import reloom
from reloom.data.templates.plain import PlainTemplate
from reloom.formats import folder as export_folder
from reloom.store.bundle import write_tensors
from reloom.store.loading import read_weights
from tests.formats.samples import command, contents, export, refusal, tiny_bundle, tokenizer
from tests.runs import train_tiny
from tests.tiny import OURS

FORMATS = ["bundle", "stablehlo", "savedmodel", "huggingface", "gguf"]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return tiny_bundle(tmp_path_factory.mktemp("source") / "tiny", extra="sizes.n_layers = 1\n")


def test_a_run_becomes_a_bundle_in_the_default_place(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    run = train_tiny(tmp_path / "train", "relm", "-checkpoint_every", 2, gin="sizes.n_layers = 1")
    assert "Exports: bundle, stablehlo, savedmodel. Not gguf" in capsys.readouterr().err
    result = command("export", "-checkpoint", 2)
    out = tmp_path / "export" / "out" / "train-bundle"
    assert result == {"format": "bundle", "out": str(out), "step": 2, "largest_logit_difference": 0}
    names = ["bpe.model", "config.gin", "manifest.json", "model.json", "model.safetensors", "template.json"]
    assert sorted(map(str, contents(out))) == names
    saved, exported = read_weights(run, 2).weights, read_weights(out).weights
    assert saved.keys() == exported.keys() and all((saved[name] == exported[name]).all() for name in saved)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", OURS)
def test_a_bundle_writes_the_checkpoints_greedy_tokens(name, tmp_path):
    source = tiny_bundle(tmp_path / name, name)
    export(source, "bundle", tmp_path / "out")
    first, second = (reloom.load(p).generate("the", temperature=0, max_tokens=1) for p in (source, tmp_path / "out"))
    assert first == second and contents(source) == contents(tmp_path / "out")


@pytest.mark.parametrize("form", FORMATS)
def test_only_an_earlier_export_is_replaced(form, source, tmp_path, capsys):
    (tmp_path / "notes" / "1").mkdir(parents=True)
    (tmp_path / "notes" / "1" / "thesis.txt").write_text("years of work")
    (tmp_path / "file").write_text("more work")
    before = contents(tmp_path), contents(source)
    for out, cause in ((tmp_path / "notes", "not an earlier"), (tmp_path / "file", "is a file"), (source, "being")):
        assert cause in refusal(capsys, "export", "-dir", source, "-format", form, "-out", out)
    assert (contents(tmp_path), contents(source)) == before


@pytest.mark.parametrize("form", ["bundle", "huggingface", "gguf"])
def test_exporting_again_replaces_the_export_unless_files_were_added(form, source, tmp_path, capsys):
    out = tmp_path / "out"
    out.mkdir()
    export(tiny_bundle(tmp_path / "other", extra="sizes.n_layers = 1\n", seed=1), form, out)
    first = contents(out)
    export(source, form, out)
    assert contents(out).keys() == first.keys() and contents(out) != first
    assert sorted(path.name for path in tmp_path.iterdir()) == ["other", "out"]
    assert "not an earlier stablehlo" in refusal(capsys, "export", "-dir", source, "-format", "stablehlo", "-out", out)
    (out / "README.md").write_text("A model card.")
    assert "README.md" in refusal(capsys, "export", "-dir", source, "-format", form, "-out", out)


@pytest.mark.parametrize("form", ["bundle", "stablehlo", "huggingface"])
def test_an_export_that_differs_from_the_checkpoint_is_not_kept(form, source, tmp_path, capsys, monkeypatch):
    out = tmp_path / "out"
    export(source, form, out)
    earlier, save = contents(tmp_path), safetensors.numpy.save

    def wrong(tensors):
        return {name: tensor * 1.02 for name, tensor in tensors.items()}

    monkeypatch.setattr(safetensors.numpy, "save", lambda tensors, **options: save(wrong(tensors), **options))
    monkeypatch.setattr("reloom.store.bundle.write_tensors", lambda file, tensors: write_tensors(file, wrong(tensors)))
    assert "does not match" in refusal(capsys, "export", "-dir", source, "-format", form, "-out", out, status=1)
    assert contents(tmp_path) == earlier


def test_a_full_disk_leaves_nothing_behind(source, tmp_path, capsys, monkeypatch):
    def fill(folder, *_):
        raise export_folder.disk_full(folder)

    monkeypatch.setattr(export_folder, "write_record", fill)
    flags = ["-format", "huggingface", "-out", tmp_path / "out"]
    assert "disk is full" in refusal(capsys, "export", "-dir", source, *flags, status=1)
    assert not list(tmp_path.iterdir())


def test_stablehlo_is_lowered_for_three_platforms(source, tmp_path):
    export(source, "stablehlo", tmp_path / "out")
    record = json.loads((tmp_path / "out" / "export.json").read_text())
    assert record["platforms"] == ["cpu", "cuda", "tpu"]
    assert {"prefill-48.mlirbc", "decode.mlirbc", "generate.py"} < set(record["files"])


def test_a_damaged_bundle_is_refused_by_name(tmp_path, capsys):
    weights = tiny_bundle(tmp_path / "tiny") / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-1] + b"\x01")
    assert "model.safetensors" in refusal(capsys, "export", "-dir", tmp_path / "tiny", "-out", tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("sampling", "written"),
    [
        ({}, {}),
        ({"temperature": 0.6, "top_p": 0.9}, {"do_sample": True, "temperature": 0.6, "top_p": 0.9}),
        ({"temperature": 0, "top_k": 5, "repetition_penalty": 1.1}, {"do_sample": False, "repetition_penalty": 1.1}),
    ],
)
def test_a_hugging_face_export_keeps_the_sampling_settings(sampling, written, tmp_path):
    template = PlainTemplate(tokenizer(), sampling=sampling)
    export(tiny_bundle(tmp_path / "b", extra="sizes.n_layers = 1", template=template), "huggingface", tmp_path / "out")
    config = json.loads((tmp_path / "out" / "generation_config.json").read_text())
    assert {name: value for name, value in config.items() if "token" not in name} == written


@pytest.mark.parametrize("form", ["stablehlo", "savedmodel"])
@pytest.mark.parametrize(("flags", "window"), [([], 1024), (["-max_length", 3000], 3000)])
def test_compiled_formats_get_a_window_that_fits(form, flags, window, tmp_path, monkeypatch):
    exporter = SimpleNamespace(export=lambda loaded, out: loaded.model.max_len)
    monkeypatch.setitem(sys.modules, f"reloom.formats.{form}", exporter)
    published = tiny_bundle(tmp_path / "b", "llama", extra="Llama.max_len = 131072")
    assert export(published, form, tmp_path / "out", *flags)["largest_logit_difference"] == window


def test_a_narrower_window_exports_and_other_formats_take_none(source, tmp_path, capsys):
    assert export(source, "stablehlo", tmp_path / "out", "-max_length", 32)["largest_logit_difference"] < 1e-4
    assert json.loads((tmp_path / "out" / "export.json").read_text())["prefill_widths"] == [32]
    assert "is for the formats" in refusal(capsys, "export", "-dir", source, "-max_length", 32, "-out", tmp_path / "b")
