import jax
import pytest

from reloom import resources
from reloom.config import statements
from reloom.config.layering import draft, load_config
from reloom.errors import UserError
from reloom.training.plan import make_plan
from reloom.training.resolving import even_batch, resolve
from reloom.training.summary import warn_of_surprises


def batch_on(shards, given):
    spec = draft(given).spec
    size = even_batch(spec.run, spec.settings.find("run.batch_size"), shards)
    return size, None if size == spec.run.batch_size else spec.run.batch_size


@pytest.mark.parametrize("preset", [*statements.preset_names(), None])
def test_a_preset_takes_the_smallest_batch_that_divides(preset):
    config = load_config(preset)
    own, was = batch_on(1, config)
    assert was is None
    for shards in (8, 256):
        size, was = batch_on(shards, config)
        assert size % shards == 0 and own <= size < own + shards
        assert was == (own if size > own else None)


def test_a_preset_is_one_however_it_is_named(tmp_path, monkeypatch):
    (tmp_path / "mine.gin").write_text("include 'gpt2'\nrun.steps = 5")
    (tmp_path / "silent.gin").write_text("run.steps = 5")
    monkeypatch.chdir(resources.ROOT)
    assert batch_on(8, load_config("configs/gpt2.gin")) == batch_on(8, load_config(tmp_path / "mine.gin")) == (16, 12)
    assert batch_on(32, load_config(None)) == batch_on(32, load_config(tmp_path / "silent.gin")) == (32, 16)


def test_a_chosen_batch_is_refused(tmp_path, monkeypatch):
    (edited := tmp_path / "config.gin").write_text("run.batch_size = 12")
    monkeypatch.chdir(resources.PRESETS)
    chosen = [load_config(edited), load_config("gpt2", ["run.batch_size = 12"])]
    for config in (*chosen, load_config("gpt2", flags={"run.batch_size": 12})):
        with pytest.raises(UserError, match="-batch_size 8 or 16"):
            batch_on(8, config)
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError, match="-batch_size 8 or 16"):
        batch_on(8, load_config(None))


def test_the_rounded_batch_is_announced_and_saved(caplog):
    run = resolve(load_config("llama"))
    warn_of_surprises(plan := make_plan(run.spec), run)
    assert "batch of 6 is rounded up to 8, to divide among 4 device(s)" in caplog.text
    assert "run.batch_size = 8\n" in plan.config_text
    assert resolve(load_config("llama"), devices=jax.devices()[:1]).spec.run.batch_size == 6
