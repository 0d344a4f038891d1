"""Questions about one text: scattering examples to train on, and reading the text once."""

import json
import re

import numpy as np
import pytest

from reloom.cli.main import main
from reloom.data.scattering import flowed, scattered, sentences
from reloom.errors import UserError
from reloom.generation.programs import Programs
from reloom.store.loading import with_max_length
from tests.generation.models import exactly, full_pass_logprobs, lively_model, save

BOOK = "".join(f"The weaver number {n}\r\nwove {n * 7} threads. " for n in range(9))
QUESTIONS = ["the weaver wove", "quick number 3 threads", "the weaver wove"]


@pytest.mark.parametrize("name", ["recall", "llama"])
def test_each_answer_is_that_of_the_document_and_its_question_alone(name, monkeypatch):
    monkeypatch.setattr("reloom.generation.documents._PIECE", 15)  # Three of the local attention's windows.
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
    pairs = [[turn["content"] for turn in record["messages"]] for record in records]
    assert [answer for _, answer in pairs].count("mill") == 30
    assert len({prompt for prompt, _ in pairs}) > 55
    for prompt, answer in pairs:
        story = sentences(stories[answer])
        assert re.fullmatch("".join(f".* {re.escape(sentence)}" for sentence in story), prompt)
        assert len(story) == 2 + (answer == "mill")
    assert any(prompt.count("Where") > 1 for prompt, _ in pairs)
    assert scatter(tmp_path, "Bo is here. Who is?\tBo\n") == 2 and "exists" in capsys.readouterr().err


def test_examples_that_begin_with_the_same_facts_are_asked_in_one_text():
    one, two = "Ann is at the mill.", "Ann is at the inn."
    examples = [(f"{one} Where?", "mill"), (f"{one} Who?", "Ann"), (f"{one} {two} Where?", "inn"), (f"{two} Who?", "A")]
    texts = [[turn["content"] for turn in record["messages"]] for record in scattered(examples, ["1 2."], 4)]
    short, long = sorted(texts, key=len)
    assert short[1::2] == ["A"] and long[1::2] == ["mill", "Ann", "inn"]
    assert [(one in turn, two in turn) for turn in long[::2]] == [(True, False), (False, False), (False, True)]
    many = list(scattered([(f"{one} Who is {n}?", "Ann") for n in range(500)], sentences(BOOK), 500))
    assert sum(len(record["messages"]) for record in many) == 1000 > 20 * len(many)
    assert max(sum(len(turn["content"].split()) for turn in record["messages"]) for record in many) < 500


def test_no_text_gives_away_an_answer_by_repeating_its_question():
    examples = [("Ann is at the mill. Where?", "mill"), ("Ann is at the mill. Bo left. Where?", "mill")]
    assert [len(record["messages"]) for record in scattered(examples, ["1 2."], 2)] == [2, 2]


def test_an_example_without_facts_is_refused(tmp_path, capsys):
    assert scatter(tmp_path, "Bo is here. Who is?\tBo\nWhere is Ann?\tmill\n") == 2
    assert "example 2 is not facts and a question" in capsys.readouterr().err
    assert not (tmp_path / "long.jsonl").exists()
