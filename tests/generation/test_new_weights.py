"""An engine takes new weights, as from a model in training, without compiling or remembering anything."""

import contextlib
import dataclasses

import jax
import pytest

from reloom.generation.engine import Engine
from reloom.generation.prefixes import PrefixCache
from reloom.generation.settings import Sampling
from reloom.parallel.sharding import make_mesh
from tests.generation.models import exactly, full_pass_logprobs, lively_model
from tests.tiny import lively_weights
from tests.training.test_step import take_step, trainer_on

PROMPTS = ["the weaver", "number 7", "quick brown"]
GREEDY = Sampling(temperature=0, logprobs=0, **exactly(4))


def answers(engine, prompts):
    jobs = [engine.submit(prompt, GREEDY) for prompt in prompts]
    while engine.active:
        engine.step()
    return jobs


def assert_written_by(loaded, weights, jobs):
    for job in jobs:
        ids = job.window.tokens
        full = full_pass_logprobs(dataclasses.replace(loaded, weights=weights), ids)
        expected = [full[place - 1, ids[place]] for place in range(job.prompt_tokens, len(ids))]
        assert [token.logprob for token in job.logprobs] == pytest.approx(expected, abs=1e-4)


@contextlib.contextmanager
def no_compiling():
    compiled = []

    def note(event, seconds, fun_name="", **_):
        if event.endswith("jaxpr_to_mlir_module_duration"):
            compiled.append(fun_name)

    jax.monitoring.register_event_duration_secs_listener(note)
    try:
        yield
    finally:
        jax.monitoring.unregister_event_duration_listener(note)
    assert not compiled


def test_a_batch_follows_new_weights_and_reuses_nothing_that_the_old_read(monkeypatch):
    monkeypatch.setattr("reloom.generation.engine._SECONDS_PER_STEP", 1e6)  # So all prompts join the batch at once.
    loaded = lively_model().loaded
    engine, other = Engine(loaded, 4, PrefixCache()), jax.device_put(lively_weights(loaded.model, seed=1))
    answers(engine, PROMPTS)
    assert all(job.reused_tokens == job.prompt_tokens for job in answers(engine, PROMPTS))
    with no_compiling():
        engine.set_weights(other)
        jobs = answers(engine, PROMPTS)
    assert all(job.reused_tokens < job.prompt_tokens for job in jobs)
    assert_written_by(loaded, other, jobs)


def test_engines_that_share_prefixes_but_not_weights_keep_apart():
    loaded, prefixes = lively_model().loaded, PrefixCache()
    other = dataclasses.replace(loaded, weights=jax.device_put(lively_weights(loaded.model, seed=1)))
    engines = [(one, Engine(one, 1, prefixes)) for one in (loaded, other)]
    for one, engine in engines * 2:
        assert_written_by(one, one.weights, answers(engine, PROMPTS[:1]))


def test_it_samples_from_adapters_between_their_steps():
    loaded = lively_model("llama", extra="sizes.n_layers = 1\nlora.rank = 2\n").loaded
    trainer = trainer_on(loaded.model, make_mesh(devices=jax.devices()[:1]))
    engine = Engine(dataclasses.replace(loaded, weights=trainer.weights), 1)
    (before,) = answers(engine, PROMPTS[:1])
    take_step(trainer)  # It uses up the arrays that the engine was given.
    with no_compiling():
        engine.set_weights(trainer.weights)
        (after,) = answers(engine, PROMPTS[:1])
    assert after.logprobs != before.logprobs
    assert_written_by(loaded, trainer.weights, [after])


def test_weights_cannot_change_under_a_job():
    loaded = lively_model().loaded
    engine = Engine(loaded, 1)
    engine.submit("a", GREEDY)
    with pytest.raises(RuntimeError, match="active"):
        engine.set_weights(loaded.weights)
