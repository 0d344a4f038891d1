import jax
import numpy as np
import pytest

from reloom.generation.engine import Engine
from reloom.generation.prompts import Window
from reloom.generation.settings import Sampling
from tests.generation.models import exactly, lively_model

PROMPTS = ["the weaver", "", "wove 21 quick brown threads, 한국어 😀"]
# Its cache must grow from 128 to 160 tokens, and its local window is wider than a short prompt's cache.
LONG = "data.max_length = 160\nLocalBlock.window = 40\n"
WITHOUT_CACHE = "Decoder.blocks = [@LocalBlock, @trax.layers.Relu]\n"


def assert_greedy(model, prompt, tokens):
    """Each token is the likeliest under a full pass over the window as it then stood."""
    loaded, special = model.loaded, model.loaded.tokenizer.special
    full_pass = jax.jit(loaded.model.logits)
    window = Window(loaded, prompt)
    while part := tokens[: window.room]:
        first, tokens = len(window) - 1, tokens[window.room :]
        for token in part:
            window.append(token)
        row = np.pad(window.tokens[:-1], (0, loaded.model.max_len + 1 - len(window)))
        logits = np.array(full_pass(loaded.weights, row[None], np.array([window.prompt_length])))[0]
        logits[:, [*loaded.tokenizer.control_ids, special.end]] = -np.inf
        assert logits[first : first + len(part)].argmax(-1).tolist() == part
        window.slide()


def finish(engine):
    while engine.active:
        engine.step()


@pytest.mark.parametrize(
    ("name", "kind", "extra"),
    [
        ("reformer", "text", LONG),
        ("gpt2", "pairs", ""),
        ("encoder_decoder", "text", ""),
        ("hybrid", "pairs", WITHOUT_CACHE),
        ("trax_transformer", "text", "sizes.n_layers = 1\n"),
    ],
    ids=["reformer", "gpt2", "encoder_decoder", "a block without a cache", "stock Trax"],
)
@pytest.mark.exhaustive_but("gpt2", "encoder_decoder", "a block without a cache")
def test_greedy_text_follows_the_full_pass_past_the_window(name, kind, extra):
    model = lively_model(name, kind, extra)
    count = model.loaded.model.max_len + 40
    tokens = model.generate(PROMPTS[0], temperature=0, **exactly(count)).tokens
    assert len(tokens) == count
    assert_greedy(model, PROMPTS[0], tokens)


@pytest.mark.parametrize(
    "name",
    ["gpt2", "encoder_decoder", *(pytest.param(name, marks=pytest.mark.exhaustive) for name in ("relm", "hybrid"))],
)
@pytest.mark.parametrize("settings", [{"temperature": 0}, {"seed": 3, "top_k": 30, "repetition_penalty": 1.3}])
def test_a_prompt_gives_the_same_text_alone_in_a_batch_and_again(name, settings):
    model, settings = lively_model(name), settings | exactly(60)
    alone = [model.generate(prompt, **settings) for prompt in PROMPTS]
    assert model.generate(PROMPTS[0], **settings) == alone[0]
    assert model.generate([*PROMPTS, PROMPTS[0]], **settings) == [*alone, alone[0]]
    assert alone[0].tokens != alone[2].tokens


def test_jobs_come_and_go_without_disturbing_each_other():
    model = lively_model("reformer", "text", LONG)
    engine = Engine(model.loaded, slots=3)
    work = [
        (PROMPTS[0], {"seed": 1, "top_p": 0.9, **exactly(170)}),
        (PROMPTS[2], {"temperature": 0, **exactly(40)}),
        (PROMPTS[1], {"seed": 2**63, "temperature": 1.5, "repetition_penalty": 2.0, **exactly(150)}),
        (PROMPTS[0], {"seed": 4, **exactly(1)}),
        (PROMPTS[0], {"seed": 5, "top_k": 3, "frequency_penalty": 1, "logprobs": 1, **exactly(50)}),
    ]
    doomed, jobs, streamed = engine.submit("cancelled", Sampling(**exactly(999))), [], {}
    while engine.active:
        if len(jobs) < len(work) and engine.free_slots:
            prompt, settings = work[len(jobs)]
            jobs.append(engine.submit(prompt, Sampling(**settings)))
        if len(jobs) == 3:
            engine.cancel(doomed)
        for job, text in engine.step():
            streamed[job] = streamed.get(job, "") + text
    assert doomed.finish_reason is None and engine.free_slots == 3
    for job, (prompt, settings) in zip(jobs, work, strict=True):
        alone = model.generate(prompt, **settings)
        assert (job.tokens, job.text, streamed[job]) == (alone.tokens, alone.text, alone.text)


def test_after_warming_up_no_setting_or_prompt_compiles_the_model_again(monkeypatch):
    loaded = lively_model().loaded
    engine = Engine(loaded, slots=4)
    engine.warm_up()
    for method in ("prefill", "decode"):
        monkeypatch.setattr(type(loaded.model), method, lambda *_: pytest.fail("the model was traced again"))
    choices = [{"temperature": 0}, {"top_k": 5, "stop": "x"}, {"top_p": 0.5, "seed": 1}, {"repetition_penalty": 2}]
    for count in (1, 2, 4):
        jobs = [engine.submit("7 " * 9 * n, Sampling(max_tokens=30 + n, **choices[n])) for n in range(count)]
        finish(engine)
        assert all(job.finish_reason for job in jobs)


def test_a_full_engine_refuses_a_job():
    engine = Engine(lively_model().loaded, slots=1)
    engine.submit("a", Sampling())
    with pytest.raises(RuntimeError, match="slot"):
        engine.submit("b", Sampling())
