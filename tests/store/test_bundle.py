import json
import os

import numpy as np
import pytest
import safetensors.numpy

from reloom.errors import UserError
from reloom.store.bundle import is_bundle, read_bundle, write_bundle
from tests.store.samples import CONFIG, assert_identical, contents, flip_bit, state, tokenizer, truncate

FILES = ["bpe.model", "config.gin", "manifest.json", "model.safetensors"]


@pytest.fixture
def bundle(tmp_path):
    write_bundle(tmp_path / "bundle", state(1), CONFIG, tokenizer(), "pairs", 7)
    return tmp_path / "bundle"


def edit_manifest(bundle, change):
    manifest = json.loads((bundle / "manifest.json").read_text())
    change(manifest)
    (bundle / "manifest.json").write_text(json.dumps(manifest))


def test_it_comes_back_whole(bundle):
    stored = read_bundle(bundle)
    assert sorted(os.listdir(bundle)) == FILES
    assert (stored.kind, stored.step, stored.config_text) == ("pairs", 7, CONFIG)
    assert stored.tokenizer.fingerprint == tokenizer().fingerprint
    assert_identical(stored.weights, state(1))


def test_safetensors_alone_reads_a_transposed_weight(tmp_path):
    weights = {"kernel": np.arange(6, dtype=np.float32).reshape(2, 3).T}
    write_bundle(tmp_path, weights, CONFIG, tokenizer(), "text", 0)
    assert_identical(safetensors.numpy.load_file(tmp_path / "model.safetensors"), weights)


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("damage", [flip_bit, truncate, os.remove])
def test_damage_is_refused_by_name(bundle, name, damage):
    damage(bundle / name)
    assert is_bundle(bundle)
    with pytest.raises(UserError, match=name):
        read_bundle(bundle)


@pytest.mark.parametrize(
    "change",
    [
        lambda manifest: manifest["files"].update({"../notes.txt": {"sha256": ""}}),
        lambda manifest: manifest["files"].pop("model.safetensors"),
        lambda manifest: manifest.update(kind="poems"),
        lambda manifest: manifest.update(files=[]),
        lambda manifest: manifest.pop("step"),
    ],
)
def test_a_senseless_manifest_is_refused(bundle, change):
    edit_manifest(bundle, change)
    with pytest.raises(UserError, match=r"manifest\.json does not describe"):
        read_bundle(bundle)


def test_a_newer_format_is_refused(bundle):
    edit_manifest(bundle, lambda manifest: manifest.update(format_version=2))
    with pytest.raises(UserError, match="Upgrade Reloom"):
        read_bundle(bundle)


def test_it_replaces_an_earlier_bundle(bundle):
    write_bundle(bundle, state(2), CONFIG, tokenizer(), "pairs", 8)
    assert_identical(read_bundle(bundle).weights, state(2))
    assert os.listdir(bundle.parent) == ["bundle"]


def test_it_never_replaces_other_files(bundle):
    (bundle / "notes.txt").write_text("mine")
    before = contents(bundle)
    for out in (bundle, bundle.parent, bundle / "notes.txt"):
        with pytest.raises(UserError, match="Name a new"):
            write_bundle(out, state(2), CONFIG, tokenizer(), "pairs", 8)
    assert contents(bundle) == before


def test_other_folders_are_not_bundles(tmp_path):
    for name in ("manifest.json", "config.json", "model.safetensors"):
        (tmp_path / name).write_text("{}")
    assert not is_bundle(tmp_path)
    assert not is_bundle(tmp_path / "absent")
