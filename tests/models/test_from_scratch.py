"""The families whose blocks differ most from Llama's, from their initial weights, in the narrowest number types."""

import pytest

import reloom
from tests.formats.samples import command

PAIRS = {"red": "the weaver wove", "blue": "quick brown threads"}


@pytest.mark.exhaustive
@pytest.mark.parametrize("family", ["Qwen35", "LFM2", "Gemma2", "OLMo2", "Phi3", "Granite4"])
def test_a_family_learns_in_float16_and_answers_in_int4(family, tmp_path):
    data, run = tmp_path / "pairs.tsv", tmp_path / "run"
    data.write_text("".join(f"{question}\t{answer}\n" for question, answer in PAIRS.items()) * 8)
    settings = [f"run.model = @{family}", "sizes.d_model = 32", "sizes.n_layers = 2", "data.holdout = 0"]
    settings.append("run.samples = 0")
    flags = ["-config", "llama", "-precision", "float16", "-steps", 80, "-max_length", 32]
    command("train", "-train", data, "-dir", run, *flags, *(word for line in settings for word in ("-gin", line)))
    model = reloom.load(run, quantize="int4")
    assert {question: model.generate(question, temperature=0).text for question in PAIRS} == PAIRS
