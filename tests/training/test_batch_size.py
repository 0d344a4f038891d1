import jax
import pytest

from reloom import resources
from reloom.config import statements
from reloom.config.layering import load_config
from reloom.config.settings import RunConfig
from reloom.errors import UserError
from reloom.training.plan import make_plan, rounded_from, with_even_batch
from reloom.training.summary import warn_of_surprises


def batch_on(shards, config):
    size = config.values_of("run").get("batch_size", RunConfig.batch_size)
    even = with_even_batch(config, RunConfig(batch_size=size), shards)
    return even.values_of("run").get("batch_size", size), rounded_from(even)


@pytest.mark.parametrize("preset", [*statements.preset_names(), resources.DEFAULT_CONFIG])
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
    monkeypatch.setattr(resources, "DEFAULT_CONFIG", edited)
    with pytest.raises(UserError, match="-batch_size 8 or 16"):
        batch_on(8, load_config(edited))


def test_the_rounded_batch_is_announced_and_saved(caplog):
    plan = make_plan(make_plan(load_config("llama"), 300).config, 384)  # As when the tokenizer's size is a surprise.
    warn_of_surprises(plan)
    assert "batch of 6 is rounded up to 8, to divide among 4 device(s)" in caplog.text
    assert "run.batch_size = 8\n" in plan.config_text
    assert make_plan(load_config("llama"), 300, devices=jax.devices()[:1]).settings.batch_size == 6
