"""An engine with a prefix cache, as the server and `chat` have, writes what one without does."""

import threading

import jax
import numpy as np
import pytest

from reloom.generation.engine import Engine
from reloom.generation.prefixes import Prefix, PrefixCache
from reloom.generation.programs import Programs
from reloom.generation.prompts import TokenIds
from reloom.generation.settings import Sampling
from tests.generation.models import exactly, lively_model

LONG = "data.max_length = 200\nsizes.n_layers = 1\n"
IDS = np.random.default_rng(0).integers(5, 320, 200).tolist()
GREEDY = Sampling(temperature=0, logprobs=0, **exactly(6))


def long_model():
    return lively_model("gpt2", "text", LONG).loaded


def submit(engine, ids, sampling=GREEDY):
    return engine.submit(engine.open(TokenIds(ids)), sampling)


def answer(engine, ids):
    job = submit(engine, ids)
    while engine.active:
        engine.step()
    return job


def reused(engine, loaded, ids):
    """How many tokens it did not read, and the ids with its answer."""
    job, fresh = answer(engine, ids), answer(Engine(loaded, 1), ids)
    assert job.tokens == fresh.tokens
    assert [one.logprob for one in job.logprobs] == pytest.approx([one.logprob for one in fresh.logprobs], abs=1e-4)
    return job.reused_tokens, ids + job.tokens


def test_a_next_turn_a_retry_and_an_edit_read_only_what_is_new():
    loaded = long_model()
    engine = Engine(loaded, 1, PrefixCache())
    count, first = reused(engine, loaded, IDS[:100])
    assert count == 0
    assert reused(engine, loaded, IDS[:100])[0] == 100
    assert reused(engine, loaded, first + IDS[:70])[0] == 105  # Past the first size of cache.
    assert reused(engine, loaded, IDS[:40] + IDS[:9])[0] == 40
    assert reused(engine, loaded, IDS[:30])[0] == 29


def test_a_sliding_window_that_has_moved_on_is_not_rewound():
    loaded = lively_model("gemma3", "text").loaded
    engine = Engine(loaded, 1, PrefixCache())
    first = reused(engine, loaded, IDS[:12])[1]
    assert reused(engine, loaded, first + IDS[:9])[0] == 12
    assert reused(engine, loaded, IDS[:10] + IDS[:3])[0] == 0


@pytest.mark.parametrize("name", ["relm", "reformer"])
def test_a_cache_that_cannot_be_rewound_is_reused_whole(name):
    loaded = lively_model(name, "text").loaded
    engine = Engine(loaded, 1, PrefixCache())
    assert [reused(engine, loaded, IDS[:length])[0] for length in (9, 9, 12, 7)] == [0, 9, 9, 0]


def test_a_model_that_cannot_extend_its_cache_reuses_the_very_same_prompt(monkeypatch):
    monkeypatch.setattr("reloom.layers.relm.LoU.extendable_span", lambda self, capacity: 0)
    loaded = lively_model("relm", "text").loaded
    engine = Engine(loaded, 1, PrefixCache())
    assert [reused(engine, loaded, IDS[:length])[0] for length in (9, 9, 12)] == [0, 9, 0]


def test_a_short_prompt_overtakes_a_long_one_which_its_choices_read_once(monkeypatch):
    monkeypatch.setattr("reloom.generation.engine._SECONDS_PER_STEP", 0)
    engine = Engine(long_model(), 4, PrefixCache())
    long = [submit(engine, IDS[:190], Sampling(**exactly(1))) for _ in range(3)]
    engine.step()
    short = submit(engine, IDS[1:9], Sampling(**exactly(2)))
    engine.step()
    engine.step()
    assert short.finish_reason and not any(job.tokens for job in long)
    while engine.active:
        engine.step()
    assert [job.reused_tokens for job in long] == [0, 190, 190]


def test_only_the_job_that_needs_a_longer_cache_waits_while_it_compiles(monkeypatch):
    monkeypatch.setattr("reloom.generation.engine._LONGEST_WARMED", 128)
    may_compile, compile_reading, compiled_here = threading.Event(), Programs.compile_reading, []
    monkeypatch.setattr(Programs, "compile_reading", lambda *given: may_compile.wait(120) and compile_reading(*given))
    loaded = lively_model("gpt2", "text", LONG + "sizes.d_ff = 8\n").loaded  # No other test has compiled it.
    engine, sampling = Engine(loaded, 2, PrefixCache()), Sampling(temperature=0, **exactly(20))
    engine.warm_up()

    def note(event, seconds, fun_name="", **_):
        if event.endswith("backend_compile_duration") and threading.current_thread() is threading.main_thread():
            compiled_here.append(fun_name)

    jax.monitoring.register_event_duration_secs_listener(note)
    try:
        growing, short = submit(engine, IDS[:120], sampling), submit(engine, IDS[:9], sampling)
        while not short.finish_reason:
            engine.step()
        assert len(growing.window) <= 129
        may_compile.set()
        while engine.active:
            engine.step()
    finally:
        jax.monitoring.unregister_event_duration_listener(note)
        may_compile.set()
        engine.close()
    assert compiled_here and not [name for name in compiled_here if "decode" in name or "extend" in name]
    row = np.int32([(IDS[:120] + growing.tokens)[:-1]])
    logits = np.array(jax.jit(loaded.model.logits)(loaded.weights, row))[0, 119:]
    logits[:, [*loaded.tokenizer.control_ids, loaded.tokenizer.special.end]] = -np.inf
    assert logits.argmax(-1).tolist() == growing.tokens


@pytest.mark.parametrize(("megabytes", "kept"), [(0, []), (1, [2]), (3, [1, 2])])
def test_the_oldest_prefixes_go_when_the_cache_is_full(megabytes, kept):
    prefixes = PrefixCache(megabytes)
    for token in range(3):
        prefixes.add(Prefix(np.array([token]), np.zeros(1_400_000, np.uint8), 128, rewinds=True))
    assert [token for token in range(3) if prefixes.longest([token, 9])[1]] == kept
