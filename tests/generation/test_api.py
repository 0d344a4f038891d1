import dataclasses
import subprocess
import sys

import jax
import numpy as np
import pytest
import sentencepiece

import reloom
from reloom.data.templates import plain_template
from reloom.data.tokenizer import SentencePieceTokenizer
from reloom.errors import UserError
from reloom.generation.generator import Generator
from reloom.generation.job import Job
from reloom.generation.settings import Sampling
from tests.generation.models import exactly, full_pass_logprobs, lively_model, save, tokenizer


def test_importing_reloom_loads_no_jax():
    subprocess.run([sys.executable, "-c", "import sys, reloom; assert 'jax' not in sys.modules"], check=True)


def test_streams_may_interleave_and_add_up_to_the_completion():
    model, settings = lively_model(), {"seed": 0, **exactly(70)}
    first, second = model.stream("one", **settings), model.stream("two", **settings)
    start = next(first)
    assert "".join(second) == model.generate("two", **settings).text
    assert start + "".join(first) == model.generate("one", **settings).text != start


def test_seeds_differ_and_no_seed_is_a_new_one_each_time():
    model = lively_model()
    assert len({model.generate("a", seed=seed, **exactly(12)).text for seed in (0, 1, 2**32, None, None)}) == 5


def test_more_prompts_than_slots_come_back_in_order():
    model, prompts = lively_model(), [f"number {n}" for n in range(11)]
    settings = {"seed": 1, "max_tokens": 20, "stop": ["e", "r"]}
    completions = model.generate(prompts, **settings)
    assert completions == [model.generate(prompt, **settings) for prompt in prompts]
    assert model.generate([]) == []


def test_a_stop_string_ends_the_text_before_it():
    model, settings = lively_model(), {"seed": 2, **exactly(40)}
    whole = model.generate("a", **settings)
    stop = whole.text[20:24]
    stopped = model.generate("a", stop=stop, **settings)
    assert (whole.finish_reason, stopped.finish_reason) == ("length", "stop")
    assert stopped.text == whole.text.partition(stop)[0] == "".join(model.stream("a", stop=stop, **settings))
    assert stopped.tokens == whole.tokens[: len(stopped.tokens)] != whole.tokens


def test_control_ids_are_never_written_and_the_end_waits_for_min_tokens():
    loaded, special = lively_model().loaded, tokenizer().special
    embedding = np.array(loaded.weights["tokens.embedding"])
    embedding[list(tokenizer().control_ids), 0], embedding[special.end, 0] = 20, 10
    embedding[tokenizer().vocab_size :, 0] = 30
    favouring = {"tokens.embedding": embedding, "final_norm.bias": np.eye(16, dtype=np.float32)[0] * 20}
    model = Generator(dataclasses.replace(loaded, weights=loaded.weights | jax.device_put(favouring)))
    for least in (0, 1, 9):
        completion = model.generate("a", min_tokens=least, temperature=0)
        assert (len(completion.tokens), completion.finish_reason) == (least, "stop")
        assert all(map(tokenizer().token_bytes, completion.tokens))


def test_a_huge_penalty_never_repeats_a_token_of_the_prompt_or_the_text():
    written = lively_model().generate("the weaver", temperature=0, repetition_penalty=1e9, **exactly(60)).tokens
    assert len(set(written) - set(tokenizer().encode("the weaver"))) == 60


@pytest.mark.parametrize("name", ["gpt2", "relm"])
def test_logprobs_are_the_models_own_whatever_the_settings(name):
    model, prompt = lively_model(name, "text"), [tokenizer().special.start, *tokenizer().encode("the weaver wove")]
    settings = {"seed": 0, "repetition_penalty": 2, "min_p": 0.1, **exactly(9)}
    done = model.generate("the weaver wove", logprobs=3, echo=True, **settings)
    assert done.tokens == model.generate("the weaver wove", **settings).tokens
    ids = prompt + done.tokens
    assert [entry.token for entry in done.logprobs] == ids[1:] and done.logprobs[0].logprob is None
    for entry, row in zip(done.logprobs[1:], full_pass_logprobs(model.loaded, ids)[1:-1], strict=True):
        assert [other.token for other in entry.top] == np.argsort(-row)[:3].tolist()
        listed = (entry, *entry.top)
        assert [other.logprob for other in listed] == pytest.approx([row[other.token] for other in listed], abs=1e-4)


def test_the_rarer_settings_hold_for_every_token_and_unknown_ones_are_refused():
    model, settings = lively_model(), {"temperature": 0, **exactly(6)}
    assert model.generate("a", logit_bias={300: 100}, **settings).tokens == [300] * 6
    assert model.generate("a", max_tokens=0).tokens == []
    with pytest.raises(UserError, match="no setting top_q"):
        model.generate("a", top_q=1)


def test_a_long_prompt_is_cut_from_the_left_saying_so(capsys):
    model, tail = lively_model(), " 1 2 3" * 30
    first, second = model.generate(["the weaver" + tail, "brown" + tail], seed=0, max_tokens=9)
    assert first.tokens == second.tokens and first.prompt.startswith("the weaver")
    assert "prompt 2 is too long for the model's window of 48 tokens" in capsys.readouterr().err


@pytest.mark.parametrize(("kind", "prompt", "text"), [("pairs", "a", "b"), ("text", "a", " b"), ("text", "", "b")])
def test_the_space_that_a_foreign_tokenizer_adds_does_not_start_a_response(tmp_path, kind, prompt, text):
    options = dict(model_prefix=str(tmp_path / "m"), vocab_size=8, hard_vocab_limit=False, minloglevel=3)
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(["a b", "b a"]), **options)
    foreign = SentencePieceTokenizer((tmp_path / "m.model").read_bytes())
    job = Job(dataclasses.replace(lively_model().loaded, template=plain_template(kind, foreign)), prompt, Sampling())
    assert job.take(foreign.encode("b")) == text


@pytest.mark.parametrize(("name", "kind"), [("gpt2", "pairs"), ("gpt2", "text"), ("encoder_decoder", "pairs")])
def test_score_is_the_loss_of_the_response_alone(name, kind):
    model = lively_model(name, kind)
    prompt = [
        tokenizer().special.start,
        *tokenizer().encode("the weaver"),
        *[tokenizer().special.sep] * (kind == "pairs"),
    ]
    targets = tokenizer().encode(" wove 한") + [tokenizer().special.end] * (kind == "pairs")
    row = np.array([prompt + targets])
    logits = jax.jit(model.loaded.model.logits)(model.loaded.weights, row, np.array([len(prompt)]))
    losses = -np.asarray(jax.nn.log_softmax(logits))[0, np.arange(len(targets)) + len(prompt) - 1, targets]
    score = model.score("the weaver", " wove 한")
    expected = (losses.mean(), np.exp(losses.mean()), losses.sum() / np.log(2) / 9, len(targets))
    assert dataclasses.astuple(score) == pytest.approx(expected, rel=1e-5)


def test_score_counts_each_token_of_a_long_text_once():
    model, text = lively_model(kind="text"), "quick brown 한국어 threads " * 12
    assert model.score(text).tokens == len(tokenizer().encode(text)) > 3 * 48
    assert model.score(text) == model.score("", text)


@pytest.mark.parametrize("call", [lambda m: m.generate([[1, 2]]), lambda m: m.stream("\ud800"), lambda m: m.score("")])
def test_what_is_not_text_is_refused(call):
    with pytest.raises(UserError):
        call(lively_model())


@pytest.mark.parametrize(
    ("name", "devices"),
    [
        ("gpt2", 2),
        *(pytest.param(name, 4, marks=pytest.mark.exhaustive) for name in ("gpt2", "relm", "trax_transformer")),
        *(pytest.param(name, 2, marks=pytest.mark.exhaustive) for name in ("reformer", "recall", "encoder_decoder")),
    ],
)
def test_a_model_split_across_devices_gives_the_same_greedy_tokens(tmp_path, name, devices):
    whole, prompts = lively_model(name), ["the weaver", "wove 21"]
    split = reloom.load(save(whole, tmp_path / "bundle"), devices=devices)
    weights = split.loaded.weights.values()
    assert sum(w.addressable_shards[0].data.size for w in weights) < 1.25 / devices * sum(w.size for w in weights)
    settings = {"temperature": 0, "repetition_penalty": 1.5, **exactly(20)}
    assert split.generate(prompts, **settings) == whole.generate(prompts, **settings)
