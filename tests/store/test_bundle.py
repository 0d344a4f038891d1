import json
import os
import tracemalloc

import numpy as np
import pytest
import safetensors.numpy

from reloom.errors import UserError
from reloom.store.bundle import is_bundle, read_bundle, write_bundle
from reloom.store.stored import Origin
from tests.store import samples
from tests.store.samples import CONFIG, assert_identical, contents, flip_bit, state, tokenizer, truncate
from tests.tiny import tiny_model

FILES = ["bpe.model", "config.gin", "manifest.json", "model.json", "model.safetensors", "template.json"]
ORIGIN = Origin("someone/model", "abc123")


@pytest.fixture
def bundle(tmp_path):
    write_bundle(
        tmp_path / "bundle", samples.stored(state(1), 7, model_config=tiny_model("gpt2").config, origin=ORIGIN)
    )
    return tmp_path / "bundle"


def edit_manifest(bundle, change):
    manifest = json.loads((bundle / "manifest.json").read_text())
    change(manifest)
    (bundle / "manifest.json").write_text(json.dumps(manifest))


def test_it_comes_back_whole(bundle):
    stored = read_bundle(bundle)
    assert sorted(os.listdir(bundle)) == FILES
    assert (stored.kind, stored.step, stored.settings.text()) == ("pairs", 7, CONFIG.text())
    assert (stored.model_config, stored.origin) == (tiny_model("gpt2").config, ORIGIN)
    assert stored.template.to_json() == samples.template().to_json()
    assert stored.tokenizer.fingerprint == tokenizer().fingerprint
    assert_identical(stored.weights, state(1))


def test_safetensors_alone_reads_a_transposed_weight(tmp_path):
    weights = {"kernel": np.arange(6, dtype=np.float32).reshape(2, 3).T}
    write_bundle(tmp_path, samples.stored(weights, 0, "text"))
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
        lambda manifest: manifest["files"].pop("template.json"),
        lambda manifest: manifest.update(origin={"name": 3}),
    ],
)
def test_a_senseless_manifest_is_refused(bundle, change):
    edit_manifest(bundle, change)
    with pytest.raises(UserError, match=r"manifest\.json does not describe"):
        read_bundle(bundle)


@pytest.mark.parametrize(
    "entry",
    [
        {"dtype": "F32", "shape": [2**40], "data_offsets": [0, 2**42]},
        {"dtype": "F32", "shape": [-1, -1], "data_offsets": [0, 4]},
        {"dtype": "F32", "shape": [1], "data_offsets": [4, 8]},
        {"dtype": "F7", "shape": [1], "data_offsets": [0, 4]},
        "text",
    ],
)
def test_a_senseless_header_is_refused_before_any_memory_is_taken(bundle, entry):
    header = json.dumps({"w": entry}).encode()
    (bundle / "model.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + bytes(4))
    with pytest.raises(UserError, match=r"model\.safetensors cannot be read"):
        read_bundle(bundle)


def test_weights_are_written_one_at_a_time_and_read_without_a_second_copy(tmp_path):
    class Lazy:
        shape, dtype = (256, 1024), np.dtype(np.float32)

        def __array__(self, dtype=None, copy=None):
            return np.ones(self.shape, self.dtype)

    stored = samples.stored({f"w{i}": Lazy() for i in range(16)})
    tracemalloc.start()
    try:
        write_bundle(tmp_path, stored)
        written = tracemalloc.get_traced_memory()[1]
        weights = read_bundle(tmp_path).weights
        read = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert written < 4 * 2**20 and read < 20 * 2**20
    assert sum(weight.sum() for weight in weights.values()) == 2**22


def test_a_newer_format_is_refused(bundle):
    edit_manifest(bundle, lambda manifest: manifest.update(format_version=3))
    with pytest.raises(UserError, match="Upgrade Reloom"):
        read_bundle(bundle)


def test_it_replaces_an_earlier_bundle(bundle):
    write_bundle(bundle, samples.stored(state(2), 8, "pairs"))
    assert_identical(read_bundle(bundle).weights, state(2))
    assert os.listdir(bundle.parent) == ["bundle"]


def test_it_never_replaces_other_files(bundle):
    (bundle / "notes.txt").write_text("mine")
    before = contents(bundle)
    for out in (bundle, bundle.parent, bundle / "notes.txt"):
        with pytest.raises(UserError, match="Name a new"):
            write_bundle(out, samples.stored(state(2), 8, "pairs"))
    assert contents(bundle) == before


def test_other_folders_are_not_bundles(tmp_path):
    for name in ("manifest.json", "config.json", "model.safetensors"):
        (tmp_path / name).write_text("{}")
    assert not is_bundle(tmp_path)
    assert not is_bundle(tmp_path / "absent")
