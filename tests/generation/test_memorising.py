"""From a file of pairs to a trained model's exact answers."""

import json

import pytest

import reloom
from reloom.cli.main import main
from tests.runs import tiny_arguments, train_tiny

PAIRS = {
    "안녕하세요?": "네, 반갑습니다.",
    "How do you feel? 😀": "Happy 🎉 and  calm",
    "Where is it?": "In /tmp, not /bin or /new.",
    "Say </s> now": "Here: </s> and <pad> stay text",
}
SMALL_PRESETS = ["reformer", "relm", "gpt2", "hybrid", "encoder_decoder", "trax_reformer"]


def assert_memorised(folder, capsys):
    capsys.readouterr()
    prompts = [part for context in PAIRS for part in ("-prompt", context)]
    assert main(["generate", "-dir", str(folder), "-temperature", "0", "-json", *prompts]) == 0
    completions = json.loads(capsys.readouterr().out)["completions"]
    assert {done["prompt"]: done["text"] for done in completions} == PAIRS
    assert {done["finish_reason"] for done in completions} == {"stop"}


@pytest.mark.exhaustive
def test_a_tiny_model_returns_each_response_exactly_and_stops(tmp_path, capsys):
    gin = "sizes.d_model = 32\nsizes.n_layers = 1\nrun.report_every = 150\n"
    assert_memorised(train_tiny(tmp_path / "run", "gpt2", "-steps", 150, pairs=PAIRS.items(), gin=gin), capsys)


@pytest.mark.exhaustive
@pytest.mark.parametrize("preset", SMALL_PRESETS)
def test_each_small_preset_returns_each_response_exactly_and_stops(tmp_path, capsys, preset):
    data = tmp_path / "pairs.tsv"
    data.write_text("".join(f"{context}\t{response}\n" for context, response in PAIRS.items()), encoding="utf-8")
    flags = ["-config", preset, "-train", data, "-val", data, "-steps", 150, "-batch_size", 4, "-max_length", 64]
    flags += ["-gin", "run.samples = 0"]
    assert main(["train", "-dir", str(tmp_path / "run"), *map(str, flags)]) == 0
    assert_memorised(tmp_path / "run", capsys)


@pytest.mark.exhaustive
@pytest.mark.parametrize(("name", "steps"), [("gpt2", 400), ("encoder_decoder", 1000)])
def test_a_model_trained_on_text_writes_the_rest_of_it_past_its_window(tmp_path, name, steps):
    cycle = "the quick brown fox jumps over a lazy dog while 12 weavers sing. "
    text = tmp_path / "text.txt"
    text.write_text(cycle * 200)
    flags = ["-steps", steps, "-batch_size", 8, "-format", "text", "-vocab_size", 300]
    arguments = tiny_arguments(tmp_path / "run", name, *flags, gin="sizes.d_model = 32\nrun.report_every = 400\n")
    assert main([str(text) if argument.endswith(".tsv") else argument for argument in arguments]) == 0
    completion = reloom.load(tmp_path / "run").generate(cycle + "the quick brown", temperature=0, max_tokens=150)
    assert len(completion.tokens) == 150 and (cycle * 200).startswith("the quick brown" + completion.text)
