"""Rejected answers, good and bad ones and prompts alone: how they are read, held out and packed."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from reloom.data.corpus import Corpus
from reloom.data.feedback import Piece, RatedRows, RowLayout
from reloom.data.notes import Notes
from reloom.data.options import DataOptions, TokenizerOptions
from reloom.data.prepare import encode_sources, prepare
from reloom.errors import UserError


def user(text):
    return {"role": "user", "content": text}


def bot(text, **more):
    return {"role": "assistant", "content": text, **more}


def lines(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


@pytest.fixture
def rated(write):
    """Each example's texts, with its rejected answer or else its label."""

    def rated(feedback, content, name="a.jsonl", **options):
        corpus = Corpus(write(name, content), DataOptions(feedback=feedback, **options))
        rated.examples = list(corpus.read(Notes()))
        return [
            (*x.texts, x.feedback.rejected.content if x.feedback.rejected else x.feedback.label) for x in rated.examples
        ]

    return rated


PAIR = {"prompt": "q", "chosen": "yes", "rejected": "no"}
PAIRS = [
    PAIR,
    {"prompt": [user("q")], "chosen": [bot("yes")], "rejected": [bot("no")]},
    {"chosen": [user("q"), bot("yes")], "rejected": [user("q"), bot("no")]},
    {"prompt": "q", "chosen": [user("q"), bot("yes")], "rejected": [user("q"), bot("no")], "score_chosen": 8},
    {"chosen": "\n\nHuman: q\n\nAssistant: yes", "rejected": "\n\nHuman: q\n\nAssistant: no"},
    {"question": "q", "response_a": "no", "response_b": "yes", "winner": "model_b"},
]


@pytest.mark.parametrize("record", PAIRS)
def test_a_pair_is_one_example_for_dpo_and_two_for_kto_and_sft_names_dpo(record, rated, read):
    assert rated("pairs", lines(record)) == [("q", "yes", "no")]
    assert rated("labels", lines(record)) == [("q", "yes", True), ("q", "no", False)]
    assert read("a.jsonl") == [("q", "yes")] and "-objective dpo" in read.notes


def test_pairs_in_a_table_and_under_other_names(rated):
    assert rated("pairs", "prompt,chosen,rejected\nq,yes,no\nr,same,same\n", "a.csv") == [("q", "yes", "no")]
    assert rated("pairs", lines({"ask": "q", "mine": "yes", "rejected": "hm"}), columns="ask,mine") == [
        ("q", "yes", "hm")
    ]


def test_both_answers_keep_their_calls_and_their_reasoning_and_only_the_last_turn_is_scored(rated):
    call = {"type": "function", "function": {"name": "tide", "arguments": {"day": 1}}}
    answers = {"chosen": [bot("", tool_calls=[call])], "rejected": [bot("no", reasoning_content="hm")]}
    rated("pairs", lines({"prompt": [user("a"), bot("b"), user("q")], "tools": [call], **answers}))
    [example] = rated.examples
    assert [turn.scored for turn in example.messages] == [False, False, False, False, True]
    assert example.messages[0].fields == {"tools": [call]} and example.messages[-1].fields == {"tool_calls": [call]}
    assert example.feedback.rejected.fields == {"reasoning_content": "hm"}


@pytest.mark.parametrize(
    "content",
    [
        lines({"prompt": "q", "completion": "yes", "label": True}, {"prompt": "q", "completion": "no", "label": False}),
        lines(*({"prompt": [user("q")], "completion": [bot(a)], "label": a == "yes"} for a in ("yes", "no"))),
        lines(*({"messages": [user("q"), bot(a)], "label": a == "yes"} for a in ("yes", "no"))),
        lines(*({"messages": [user("q"), bot(a, feedback=mark)]} for a, mark in (("yes", "👍"), ("no", "👎")))),
        "question,answer,thumbs\nq,yes,up\nq,unrated,\nq,no,down\n",
    ],
)
def test_marked_answers_are_data_for_kto_and_sft_names_it(content, rated, read):
    name = "a.jsonl" if content.startswith("{") else "a.csv"
    assert rated("labels", content, name) == [("q", "yes", True), ("q", "no", False)]
    assert not any(turn.extra for example in rated.examples for turn in example.messages)
    assert ("q", "no") not in read(name) and "-objective kto" in read.notes


@pytest.mark.parametrize(
    ("name", "content", "texts", "columns"),
    [
        (
            "a.jsonl",
            lines({"prompt": "q", "n": 3, "tests": [{"a": 1.5}]}),
            ("q", "", None),
            {"n": 3, "tests": [{"a": 1.5}]},
        ),
        (
            "a.jsonl",
            lines({"prompt": [user("q")], "solution": "s", "answer": 4}),
            ("q", "4", True),
            {"solution": "s", "answer": 4},
        ),
        (
            "a.jsonl",
            lines({"messages": [user("q")], "label": False}),
            ("q", "false", True),
            {"messages": [user("q")], "label": False},
        ),
        ("a.jsonl", lines({"messages": [user("q"), bot("a")]}), ("q", "a", True), {"messages": [user("q"), bot("a")]}),
        ("a.csv", "prompt\nq\n", ("q", "", None), {}),
        ("a.csv", "prompt,words\nq,3\n", ("q", "", None), {"words": "3"}),
        ("a.csv", "question,answer\nq,a\n", ("q", "a", True), {"question": "q", "answer": "a"}),
    ],
)
def test_a_prompt_keeps_its_other_columns(name, content, texts, columns, rated):
    assert rated("prompts", content, name) == [texts]
    feedback = rated.examples[0].feedback
    assert json.loads(feedback.columns) == columns and feedback.is_chat == ("role" in content)


def test_prompts_alone_follow_their_split_and_may_be_lines(rated):
    content = lines(*({"prompt": split, "split": split} for split in ("train", "test")))
    assert rated("prompts", content) == [("train", "", None)]
    assert rated("prompts", "one\ntwo\n", "a.txt", format="lines") == [("one", "", None), ("two", "", None)]


@pytest.mark.parametrize(
    ("feedback", "name", "content", "remedy"),
    [
        ("pairs", "a.jsonl", lines({"prompt": "q", "completion": "a"}), "leave out -objective"),
        ("pairs", "a.jsonl", lines({"prompt": "q", "completion": "a", "label": False}), "use -objective kto"),
        ("pairs", "a.jsonl", lines(PAIR, {"prompt": "q", "chosen": "a"}), "line 2.*-skip_bad_lines"),
        ("pairs", "a.txt", "Once upon a time.", "plain text"),
        ("labels", "a.tsv", "q\ta\nr\tb\n", "marked good or bad"),
        ("labels", "a.csv", "question,answer,rating\nq,a,1\nr,b,5\n", "marked good or bad"),
        ("labels", "a.jsonl", lines({"messages": [user("q"), bot("a")]}), "-objective kto needs"),
        ("prompts", "a.csv", "prompt,total\nq,1\n,2\n", "line 3: the prompt is empty"),
        ("prompts", "a.txt", "Once upon a time.", "-format lines"),
    ],
)
def test_data_of_the_wrong_kind_is_refused(feedback, name, content, remedy, rated):
    with pytest.raises(UserError, match=remedy):
        rated(feedback, content, name)


def test_the_answers_to_one_prompt_are_held_out_together(write, tmp_path, byte_tokenizer):
    records = [{"prompt": f"q{n % 30}", "completion": f"a{n}", "label": n < 30} for n in range(60)]
    options = DataOptions(write("a.jsonl", lines(*records)), holdout=0.2, feedback="labels")
    _, *sides = prepare(options, TokenizerOptions(), tmp_path / "cache", byte_tokenizer)
    train, val = ({side.rated(index).prompt for index in range(len(side))} for side in sides)
    assert (len(train), len(val), len(train | val), sides[1].n_bad) == (24, 6, 30, 6)


def answers_in(batch, layout):
    """The prompt and the answer of each slot, from nothing but what a model and its loss would see."""
    found = []
    for inputs, targets, positions, mask, _, branches, slots in zip(*batch, strict=True):
        for slot in np.unique(slots[mask != 0]):
            own = np.flatnonzero((slots == slot) & (mask != 0))
            start = np.flatnonzero(positions[: own[0] + 1] == 0)[-1]
            seen = [place for place in range(start, own[-1] + 1) if branches[place] in (0, branches[own[0]])]
            assert (
                positions[seen].tolist() == list(range(len(seen)))
                and start // layout.length == own[-1] // layout.length
            )
            found.append((inputs[seen][: len(seen) - len(own) + 1].tolist(), targets[own].tolist()))
    return found


@given(st.lists(st.tuples(*[st.integers(1, 8)] * 3), min_size=1, max_size=30), st.booleans(), st.integers(1, 2))
def test_packing_keeps_each_pair_whole_and_in_one_row(sizes, packed, branches):
    layout, ids = RowLayout(15, packed, branches if packed else 1, sequences=2), iter(range(1, 1000))
    pairs = [[[next(ids) for _ in range(size)] for size in example] for example in sizes]
    cuts = [layout.cut(prompt, answers) for prompt, *answers in sizes]
    rows = layout.pack([[size for _, size in cut] for cut in cuts], layout.slots // 2)
    assert sorted(k for row in rows for k, _ in row) == list(range(len(pairs)))
    for row in rows:
        pieces = [
            (place, Piece(pairs[k][0], pairs[k][1:][span]))
            for k, at in row
            for place, (span, _) in zip(at, cuts[k], strict=True)
        ]
        expected = [(pairs[k][0], answer) for k, _ in row for answer in pairs[k][1:]]
        assert answers_in(layout.batch([pieces], 0), layout) == expected


def test_a_long_example_keeps_the_end_of_its_prompt_and_the_start_of_its_answers(write, tmp_path, byte_tokenizer):
    name = write("a.jsonl", lines({"prompt": "abcdefghijklmnop", "chosen": "0123456789ABC", "rejected": "no"}))
    cache = encode_sources(name, DataOptions(feedback="pairs"), byte_tokenizer, tmp_path / "cache")
    layout = RowLayout(16, True, 2, 2).holding([cache])
    rows = RatedRows(cache, layout)
    spelt = [tuple(map(cache.template.spelt, both)) for both in answers_in(rows.ordered([0]), layout)]
    assert spelt == [("<start>klmnop<sep>", "012345678"), ("<start>klmnop<sep>", "no<end>")]
    assert layout.sequences == 2 and "1 example" in rows.notes[0] and rows.labels([0])[0, :3].tolist() == [1, -1, 0]
