"""Ordinary files that could be taken for something else. Each is read rightly, or refused with the flag to give."""

import json

import pytest

from reloom.data.readers import files
from reloom.errors import UserError
from tests.data.test_readers import PAIRS, TABS, jsonl, table, turns

NUMBERED = [(i, *pair) for i, pair in enumerate(PAIRS)]
BY_COLUMN = {"question": [pair[0] for pair in PAIRS], "answer": [pair[1] for pair in PAIRS]}
SAME_PAIRS = {
    "pandas-unnamed.csv": table([("", 0, 1), *NUMBERED]),
    "pandas-unnamed-no-index.tsv": table([(0, 1), *PAIRS], delimiter="\t"),
    "r-row-names.tsv": table([("question", "answer"), *NUMBERED], delimiter="\t"),
    "named-ids.csv": table([("question_id", "question_text", "answer_text"), *NUMBERED]),
    "named-counts.csv": table([("answers", "question", "answer"), *NUMBERED]),
    "coded-ids.tsv": table([(f"L10{i}", *pair) for i, *pair in NUMBERED], delimiter="\t"),
    "zoned-times.csv": table([(f"2024-05-01T10:00:0{i}+02:00", *pair) for i, *pair in NUMBERED]),
    "author.jsonl": jsonl(*[{"user": "ann", "text": context, "reply": response} for context, response in PAIRS]),
    "other-key.jsonl": jsonl(*[{"dialog": turns(*pair)} for pair in PAIRS]),
    "bare-turns.jsonl": jsonl(*[turns(*pair) for pair in PAIRS]),
    "bare-turns.json": json.dumps([turns(*pair) for pair in PAIRS]),
    "wrapped-turns.json": json.dumps({"conversations": [{"messages": turns(*pair)} for pair in PAIRS]}),
    "split-turns.jsonl": jsonl(*[{"prompt": turns(*pair)[:1], "completion": turns(*pair)[1:]} for pair in PAIRS]),
    "sharegpt.jsonl": jsonl(*[{"conversations": turns(*pair, roles=("human", "chatgpt"))} for pair in PAIRS]),
    "pandas-default.json": json.dumps({name: dict(enumerate(cells)) for name, cells in BY_COLUMN.items()}),
    "lists.json": json.dumps(BY_COLUMN),
}


@pytest.mark.parametrize("name", SAME_PAIRS)
def test_exports_give_the_same_pairs(name, write, read):
    assert read(write(name, SAME_PAIRS[name])) == PAIRS


def test_quoting_that_first_appears_late_is_undone(write, read, monkeypatch):
    monkeypatch.setattr(files, "BLOCK", 100)
    plain = [("Is it?", "It is.")] * 30
    pairs = [*plain, ("So?", 'Say "hi".'), ("Two\nlines", "x"), *plain]
    assert read(write("a.tsv", table(pairs, delimiter="\t"))) == pairs
    assert "spreadsheet quoting" in read.notes
    spoken = [*plain, ('"Go," he said.', '"No"')]
    assert read(write("b.tsv", "".join("\t".join(pair) + "\n" for pair in spoken))) == spoken


def test_speech_that_runs_over_two_lines_does_not_join_them(write, read):
    pairs = [("What did she say?", '"I will go'), ('and not come back."', "How sad."), ("Yes.", "Well.")]
    assert read(write("a.txt", "".join("\t".join(pair) + "\n" for pair in pairs))) == pairs


def test_data_is_not_dropped_as_titles_above_a_row_that_looks_like_a_header(write, read):
    pairs = [*PAIRS, ("question", "answer"), *PAIRS]
    assert read(write("a.txt", "\n\n".join(map("\t".join, pairs)))) == pairs


def test_a_first_row_in_doubt_is_pointed_out_with_the_flag_for_the_other_reading(write, read):
    write("a.txt", "english\tfrench\n" + TABS)
    assert len(read("a.txt")) == 5
    assert "if it is a header, give its names as -columns" in read.notes
    assert read("a.txt", columns="english,french") == PAIRS
    write("a.csv", table([("Hello", "Hi"), *PAIRS]))
    assert read("a.csv") == PAIRS
    assert "if it is data, give -columns 1,2" in read.notes
    assert read("a.csv", columns="1,2") == [("Hello", "Hi"), *PAIRS]
    assert "if it is a header" in read.notes


def test_source_code_with_tabs_is_a_document(write, read):
    code = "#define\tONE\n#define\tTWO\nint\tx;\n"
    assert read(write("a.h", code)) == [code]
    assert len(read("a.h", format="pairs")) == 3


LOG = [(f"2024-05-01 10:{i:02}", ("Ann", "Bob")[i % 2], f"Message number {i}.") for i in range(30)]
IN_DOUBT = {
    "two-columns.txt": (table([row[1:] for row in LOG], delimiter="\t"), "2"),
    "chat-log.txt": (table(LOG, delimiter="\t"), "3"),
    "pandas-series.csv": (table([("", "tweet"), *[(i, row[2]) for i, row in enumerate(LOG)]]), "tweet"),
    "message-a-line.jsonl": (jsonl(*turns(*[row[2] for row in LOG])), "content"),
}


@pytest.mark.parametrize("name", IN_DOUBT)
def test_speakers_and_row_numbers_are_not_taken_for_contexts(name, write, read):
    content, columns = IN_DOUBT[name]
    with pytest.raises(UserError, match=f"(?s){name}, line 1: .*-columns {columns}(\n|$)"):
        read(write(name, content))
    assert read(name, columns=columns) == [row[2] for row in LOG]


def test_a_turn_of_weight_zero_is_context_only(write, read):
    messages = turns("a", "wrong", "c", "d")
    messages[1]["weight"] = 0
    assert read(write("a.jsonl", jsonl({"messages": messages}))) == [("a | wrong | c", "d")]
    assert "weight 0" in read.notes


def test_an_array_of_strings_on_one_line(write, read):
    assert read(write("a.json", json.dumps(["one", "two"]))) == ["one", "two"]


def test_a_row_as_a_list_is_not_taken_for_documents(write, read):
    with pytest.raises(UserError, match="line 1: the record is not a JSON object"):
        read(write("a.jsonl", jsonl(*PAIRS)))
