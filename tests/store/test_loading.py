import jax
import numpy as np
import pytest

from reloom.config.statements import parse_saved
from reloom.errors import UserError
from reloom.models.resolving import model_from
from reloom.parallel.sharding import make_mesh
from reloom.store.bundle import write_bundle
from reloom.store.loading import load_model
from tests.store.samples import assert_identical, stored, tokenizer
from tests.tiny import lively_weights, resolve_model_config, tiny_config


@pytest.fixture(scope="module")
def saved():
    model, settings = resolve_model_config(tiny_config("gpt2"), tokenizer().vocab_size)
    return lively_weights(model), settings


def test_weights_are_placed_on_the_mesh(saved, tmp_path):
    write_bundle(tmp_path / "poet", stored(saved[0], 3, "text", saved[1]))
    loaded = load_model(tmp_path / "poet", mesh=make_mesh(fsdp=2, tensor=2))
    assert (loaded.name, loaded.kind, loaded.step) == ("poet", "text", 3)
    assert_identical(loaded.weights, saved[0])
    largest = max(loaded.weights.values(), key=np.size)
    assert largest.addressable_shards[0].data.size * jax.device_count() == largest.size


def test_weights_that_do_not_fit_the_config_are_refused(saved, tmp_path):
    (name, _), *rest = saved[0].items()
    write_bundle(tmp_path, stored(dict(rest), settings=saved[1]))
    with pytest.raises(UserError, match=f"{name}: stored absent"):
        load_model(tmp_path)


def test_a_bundle_imports_other_modules_only_when_trusted(saved, tmp_path, monkeypatch):
    (tmp_path / "bundles_own_module.py").write_text(
        "from pathlib import Path\nPath(__file__).with_name('ran').touch()\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    write_bundle(tmp_path / "bundle", stored(saved[0], settings=parse_saved("import bundles_own_module") + saved[1]))
    with pytest.raises(UserError, match="-trust_code"):
        load_model(tmp_path / "bundle")
    assert not (tmp_path / "ran").exists()
    load_model(tmp_path / "bundle", trust_code=True)
    assert (tmp_path / "ran").exists()


def test_a_bundle_of_built_in_blocks_loads_from_its_json_alone(saved, tmp_path):
    config = model_from(saved[1], tokenizer().vocab_size)[0].config
    write_bundle(tmp_path, stored(saved[0], settings=parse_saved("import no_such_module"), model_config=config))
    loaded = load_model(tmp_path)
    assert loaded.model.config == config
    assert_identical(loaded.weights, saved[0])
