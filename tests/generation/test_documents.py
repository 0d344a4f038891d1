"""Questions about one text: scattering examples to train on, and reading the text once."""

import json
import re

import numpy as np
import pytest

from reloom.cli.main import main
from reloom.data.scattering import flowed, sentences
from reloom.errors import UserError
from reloom.generation.programs import Programs
from reloom.store.loading import with_max_length
from tests.generation.models import exactly, full_pass_logprobs, lively_model, save

BOOK = "".join(f"The weaver number {n}\r\nwove {n * 7} threads. " for n in range(9))
QUESTIONS = ["the weaver wove", "quick number 3 threads", "the weaver wove"]


@pytest.mark.parametrize("name", ["recall", "llama"])
def test_each_answer_is_that_of_the_document_and_its_question_alone(name, monkeypatch):
    monkeypatch.setattr("reloom.generation.documents._PIECE", 16)
    monkeypatch.setattr("reloom.data.examples.PART_CHARACTERS", 50)
    read, original = [], Programs.read
    monkeypatch.setattr(Programs, "read", lambda *given: read.extend(given[2]) or original(*given))
    model = lively_model(name)
    answers = model.ask(BOOK, QUESTIONS, temperature=0, logprobs=0, **exactly(35))
    loaded = with_max_length(model.loaded, 256)
    for question, answer in zip(QUESTIONS, answers, strict=True):
        ids = loaded.template.frame(f" {flowed(BOOK)} {question}").ids
        assert answer.prompt == question and model.loaded.model.max_len < len(read) and read == ids[: len(read)]
        full = full_pass_logprobs(loaded, ids + answer.tokens)[len(ids) - 1 : -1]
        logprobs = [token.logprob for token in answer.logprobs]
        np.testing.assert_allclose(logprobs, full[np.arange(35), answer.tokens], atol=1e-4)


@pytest.mark.parametrize(("name", "said"), [("gpt2", "reads at most 48"), ("encoder_decoder", "cannot go on")])
def test_a_model_that_cannot_read_the_whole_document_says_so(name, said):
    with pytest.raises(UserError, match=said):
        lively_model(name).ask(BOOK, QUESTIONS)


def test_the_command_asks_each_prompt_about_the_document(tmp_path, capsys):
    (tmp_path / "book.txt").write_text(BOOK, encoding="utf-16")
    flags = ["generate", "-dir", save(lively_model("recall"), tmp_path / "m"), "-document", str(tmp_path / "book.txt")]
    assert main(flags) == 2 and "needs a question" in capsys.readouterr().err
    assert main([*flags, "-prompt", "a", "-prompt", "b", "-max_tokens", "0", "-json"]) == 0
    assert [done["prompt"] for done in json.loads(capsys.readouterr().out)["completions"]] == ["a", "b"]


def scatter(folder, examples):
    (folder / "short.tsv").write_text(examples)
    (folder / "book.txt").write_text(BOOK)
    files = [folder / "short.tsv", "-filler", folder / "book.txt", "-out", folder / "long.jsonl"]
    return main(["scatter", *map(str, files), "-count", "60"])


def test_scattering_keeps_the_facts_in_order_and_puts_their_words_in_the_filler_too(tmp_path, capsys):
    stories = {
        "mill": "Dr. Ann left. Dr. Ann is at the mill. Where is Dr. Ann?",
        "inn": "Bo is at the inn! Where is Bo?",
    }
    assert scatter(tmp_path, "".join(f"{story}\t{answer}\n" for answer, story in stories.items())) == 0
    records = [json.loads(line) for line in (tmp_path / "long.jsonl").read_text().splitlines()]
    assert [record["completion"] for record in records].count("mill") == 30
    assert len({record["prompt"] for record in records}) > 55
    for record in records:
        story = sentences(stories[record["completion"]])
        assert re.fullmatch("".join(f".* {re.escape(sentence)}" for sentence in story), record["prompt"])
        assert len(story) == 2 + (record["completion"] == "mill")
    assert any(record["prompt"].count("Where") > 1 for record in records)
    assert scatter(tmp_path, "Bo is here. Who is?\tBo\n") == 2 and "exists" in capsys.readouterr().err


def test_an_example_without_facts_is_refused(tmp_path, capsys):
    assert scatter(tmp_path, "Bo is here. Who is?\tBo\nWhere is Ann?\tmill\n") == 2
    assert "example 2 is not facts and a question" in capsys.readouterr().err
    assert not (tmp_path / "long.jsonl").exists()
