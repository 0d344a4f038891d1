import json
import random

import pytest

from reloom.data import holdout
from reloom.data.examples import Conversation, Document, Message
from reloom.data.holdout import CorpusStats, choose_holdout, placed
from reloom.data.options import DataOptions, TokenizerOptions
from reloom.data.prepare import prepare
from tests.store.samples import template


def pair_of(*texts):
    return Conversation(texts)


PAIRS = [pair_of(f"What follows {n}?", f"It is {n + 1}.") for n in range(200)]


def split(examples, share=0.1):
    sides = [], []
    for validates, example in choose_holdout(CorpusStats(examples, 0, 0), share).split(placed(examples)):
        sides[validates].append(example)
    return sides


def turns(chat):
    return [text for turn in range(4) for text in ("Yes" if turn == 2 else f"Ask {chat}.{turn}", f"Say {chat}.{turn}")]


def messages(texts):
    return tuple(Message(("user", "assistant")[i % 2], text, i % 2 == 1) for i, text in enumerate(texts))


def jsonl(chats):
    lines = [[{"role": role, "content": text} for role, text, *_ in messages(texts)] for texts in chats]
    return "".join(json.dumps({"messages": line}) + "\n" for line in lines)


def test_copies_fall_on_one_side_whatever_their_case_and_order():
    examples = [*PAIRS, *PAIRS[::2], *(pair_of(f" {pair.texts[0].upper()}", pair.texts[1]) for pair in PAIRS)]
    random.Random(0).shuffle(examples)
    train, val = ({pair.texts[1] for pair in side} for side in split(examples))
    assert (len(train), len(val)) == (180, 20)


def test_a_prompt_that_lists_its_labels_does_not_carry_on_from_the_answer_before():
    labelled = [pair_of(f"Is this odd or even: {n}? Say odd or even.", ("even", "odd")[n % 2]) for n in range(200)]
    assert len({group for _, _, group, _ in placed(labelled)}) == 200
    assert [len(side) for side in split(labelled)] == [180, 20]


WRITTEN_AS = {
    "growing pairs": lambda texts: [pair_of(" | ".join(texts[:end]), texts[end]) for end in (1, 3, 5, 7)],
    "a window": lambda texts: [pair_of(" /b ".join(texts[max(0, end - 3) : end]), texts[end]) for end in (1, 3, 5, 7)],
    "turn after turn": lambda texts: [pair_of(*texts[start : start + 2]) for start in range(7)],
    "growing conversations": lambda texts: [Conversation.of(messages(texts[:end])) for end in (2, 4, 6, 8)],
}


@pytest.mark.parametrize("form", WRITTEN_AS)
def test_a_conversation_with_a_line_for_each_answer_is_held_out_whole(form):
    chats = [WRITTEN_AS[form](turns(chat)) for chat in range(30)]
    _, val = split([example for chat in chats for example in chat])
    held = [chat for chat in chats if chat[0] in val]
    assert len(held) == 3 and val == [example for chat in held for example in chat]


@pytest.mark.parametrize("form", WRITTEN_AS)
def test_the_copies_of_a_conversations_lines_stay_with_them(form):
    lines = [example for chat in range(30) for example in WRITTEN_AS[form](turns(chat))]
    doubled = [line for line in lines for _ in range(2)]
    assert split(doubled)[1][::2] == split(lines)[1]
    strays = random.Random(0).sample(lines, len(lines) // 2)
    for examples in (doubled, lines + strays, strays + lines):
        train, val = ({tuple(example.texts) for example in side} for side in split(examples))
        assert val and not train & val


def test_a_template_without_roles_gets_whole_conversations_too(write, tmp_path):
    data = DataOptions(write("a.jsonl", jsonl(map(turns, range(30)))), holdout=0.1)
    tokenizer, *sides = prepare(data, TokenizerOptions(), tmp_path / "cache", template=template())
    train, val = ({tokenizer.decode(side.bare(i)[1]).split(".")[0] for i in range(len(side))} for side in sides)
    assert (len(train), len(val), len(sides[1])) == (27, 3, 12)


def test_one_endless_dialogue_gives_its_tail_and_a_few_examples_repeated_give_nothing():
    chain = [pair_of(f"Line {n:03}", f"Line {n + 1:03}") for n in range(200)]
    assert split(chain) == (chain[:181], chain[181:])
    assert split(PAIRS[:3] * 100)[1] == []


def test_an_example_that_is_much_of_the_data_always_trains():
    for place in range(20):
        assert len(split([*PAIRS[:place], *[pair_of("Hi", "Hello")] * 50, *PAIRS[place:20]], 0.5)[1]) == 10


def test_the_tail_of_a_document_is_held_out_of_its_copy_too():
    book, note = Document("".join(f"{n:04} " for n in range(400))), Document("A note.")
    train, val = split([note, book, book, note])
    assert val == [Document(book.text[-201:])] * 2 and train[1] == train[2] == Document(book.text[:-201])


def test_more_groups_than_are_remembered_still_give_the_share_with_copies_together(monkeypatch):
    for module in (holdout, holdout):
        monkeypatch.setattr(module, "MOST_GROUPS", 100)
    examples = [pair_of(f"What follows {n % 5000}?", "More.") for n in range(10_000)]
    train, val = split(examples)
    assert len(CorpusStats(examples, 0, 0).groups) == 100
    assert not set(train) & set(val) and 900 < len(val) < 1100


TABS = [f"{pair.texts[0]}\t{pair.texts[1]}\n" for pair in PAIRS]
LINES = [f"This is line {n} of a long book about the tides.\n" for n in range(100)]


@pytest.mark.parametrize(
    ("suffix", "train", "val", "warning"),
    [
        ("tsv", TABS[:100], TABS[97:120], "3 of 23 validation examples"),
        ("tsv", TABS[:100], TABS[100:], None),
        ("jsonl", jsonl(map(turns, range(9))), jsonl([turns(3)[:4], turns(20)]), "1 of 2 validation examples"),
        ("jsonl", jsonl([turns(1)]), jsonl([turns(1)[:2] + turns(2)[2:]]), None),
        ("txt", LINES, LINES[90:], "10 of 10 lines"),
        ("txt", LINES[:51], LINES[50:], None),
    ],
    ids=["pairs", "other pairs", "a conversation's start", "only a greeting", "text", "only a line"],
)
def test_validation_data_that_trains_too_is_warned_of_each_time(write, tmp_path, capsys, suffix, train, val, warning):
    data = DataOptions(write(f"train.{suffix}", "".join(train)), write(f"val.{suffix}", "".join(val)))
    for _ in range(2):
        prepare(data, TokenizerOptions(), tmp_path / "cache", template=template())
        printed = capsys.readouterr().err
        assert f"also holds {warning}" in printed if warning else "also holds" not in printed
