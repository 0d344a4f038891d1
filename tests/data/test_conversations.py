import dataclasses
import json
import random

import numpy as np
import pytest

from reloom.data.answers import answers
from reloom.data.examples import Message
from reloom.data.options import DataOptions, TokenizerOptions
from reloom.data.prepare import prepare
from reloom.data.sequences import Sequences
from reloom.data.templates import plain_template
from reloom.data.templates.base import Encoded
from reloom.data.templates.plain import PlainTemplate, RoleTemplate
from reloom.data.templates.sandbox import render
from tests.data.chat_styles import styled_template


def chat(*texts, system=None):
    turns = [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(texts)]
    return {"messages": [{"role": "system", "content": system}, *turns] if system else turns}


@pytest.fixture
def prepared(write, tmp_path, byte_tokenizer):
    def prepared(records, template=None, **options):
        data = DataOptions(write("a.jsonl", "\n".join(map(json.dumps, records))), **{"holdout": 0, **options})
        return prepare(data, TokenizerOptions(), tmp_path, template.tokenizer if template else byte_tokenizer, template)

    return prepared


def examples(data, length, **layout):
    """Each example of each sequence, as its unscored and scored stretches in turn."""
    sequences = Sequences(data.train, data.tokenizer, length, **layout)
    batch, found = sequences.ordered(range(len(sequences))), []
    for inputs, targets, positions, mask, real in zip(*batch, strict=True):
        starts = np.flatnonzero(positions[:real] == 0)
        for start, end in zip(starts, [*starts[1:], real], strict=True):
            assert (inputs[start + 1 : end] == targets[start : end - 1]).all()
            encoded = Encoded(np.r_[inputs[start], targets[start:end]], np.r_[False, mask[start:end] > 0])
            found.append([text for text, _ in data.template.spans(encoded)])
    examples.notes, examples.bytes = " ".join(sequences.notes), sequences.scored_bytes(batch)
    return found


def shown(data, length=64, **layout):
    marked = ("".join(f"[{s}]" if i % 2 else s for i, s in enumerate(e)) for e in examples(data, length, **layout))
    return sorted(text.replace("<start>", "^").replace("<sep>", ":").replace("<end>", "$") for text in marked)


def test_a_conversation_is_encoded_once_beside_pairs_and_documents(prepared):
    record = chat("q", "a", "<sep>r", "b", system="s")
    record["messages"] += [{"role": "tool", "content": "t"}, {"role": "assistant", "content": "c", "weight": 0}]
    data = prepared([record, {"prompt": "p", "completion": "r"}, {"text": "d"}])
    assert shown(data) == ["^[d$]", "^^s^q:[a$]^:r:[b$]", "^p:[r$]"]
    ids = data.train.framed(0)[1].ids
    assert data.template.spelt(ids).endswith("<start><start><start>t<sep>c<end>")
    assert (ids == data.tokenizer.special.sep).sum() == 3


@pytest.mark.parametrize("system", [None, "s"])
@pytest.mark.parametrize("style", ["plain", "roles", "qwen3"])
def test_a_pair_is_a_conversation_of_two_turns(style, system, prepared, byte_tokenizer):
    own = {"plain": PlainTemplate(byte_tokenizer), "roles": RoleTemplate(byte_tokenizer)}
    template = own.get(style) or styled_template(style)
    pair, turns = (prepared([r], template, system=system) for r in ({"prompt": "q", "completion": "a"}, chat("q", "a")))
    assert shown(pair, 128) == shown(turns, 128) and dataclasses.replace(pair.template, columns=None) == turns.template
    [answer] = answers(pair.train)
    assert [answer] == list(answers(turns.train)) and (answer.context, answer.text) == ("q", "a")
    assert examples(pair, 128)[0][0].startswith(pair.template.spelt(pair.template.frame(answer.messages).ids))


def test_the_template_records_whether_its_model_has_seen_a_second_turn(prepared):
    def pairs(*contexts):
        return [{"prompt": context, "completion": "r"} for context in contexts]

    talked = prepared([chat("q", "a"), chat("q", "a", "r", "b", "s", "c", system="s")]).template
    assert talked.history is None
    assert prepared(pairs("a | b"), talked).template.history is None
    assert prepared(pairs("a", "a | b | c")).template.history is None
    assert prepared(pairs("ls | wc", *map(str, range(100)))).template.history == 0
    assert prepared([{"text": "d"}], talked).template.history is None


def test_a_system_turn_goes_to_examples_that_have_none(prepared):
    assert shown(prepared([chat("q", "a"), chat("r", "b", system="own")], system="s")) == ["^^own^r:[b$]", "^^s^q:[a$]"]
    data = prepared([{"prompt": "p", "completion": "r"}], system="s")
    assert shown(data) == ["^^s^p:[r$]"] and data.template.spelt(data.template.frame("x").ids).endswith(
        "s<start>x<sep>"
    )
    assert shown(prepared([chat("q", "a")], data.template)) == ["^^s^q:[a$]"]
    assert shown(prepared([chat("q", "a")], data.template, system="")) == ["^q:[a$]"]


def test_a_model_keeps_the_framing_in_which_it_learnt_to_answer(prepared, byte_tokenizer):
    records = [chat("q", "a", "r", "b")]
    assert shown(prepared(records, plain_template("pairs", byte_tokenizer))) == ["^q | a | r:[b$]", "^q:[a$]"]
    assert shown(prepared(records, plain_template("text", byte_tokenizer))) == ["^q:[a$]^r:[b$]"]
    assert prepared([{"text": "d"}], plain_template("pairs", byte_tokenizer)).template.kind == "text"


def test_whole_conversations_are_held_out(prepared):
    data = prepared([chat(f"q{n}", f"{n}", "r", f"{n}") for n in range(20)], holdout=0.1)
    train, val = ([answer.text for answer in answers(cache)] for cache in (data.train, data.val))
    assert (len(train), len(val)) == (36, 4) and not set(train) & set(val)


def test_a_long_conversation_is_split_at_turns_with_its_system_turn_and_history(prepared):
    data = prepared([chat(*"aAbBcCdDeEfF", system="s")])
    assert shown(data, 22) == ["^^s^a:[A$]^b:[B$]^c:[C$]^d:[D$]", "^^s^c:C$^d:D$^e:[E$]^f:[F$]"]
    assert "Split 1 long conversation at turns" in examples.notes


def test_one_long_turn_is_cut_and_reported(prepared):
    assert shown(prepared([chat("0123456789abcdefghij", "A", system="s")]), 16) == ["^^s^abcdefghij:[A$]"]
    assert "Cut the question or system turn before 1 answer" in examples.notes
    assert shown(prepared([chat("q", "ABCDEFGHIJKLMNOPQRST")]), 16) == ["^q:KLMN[OPQRST$]", "^q:[ABCDEFGHIJKLMN]"]
    assert "Split 1 long response" in examples.notes


@pytest.mark.parametrize("layout", [{}, {"packed": False}, {"text_as_pairs": True}])
@pytest.mark.parametrize(("style", "length"), [(None, 4), (None, 24), ("qwen3", 64), ("gemma3", 90), ("llama3", 16)])
def test_every_token_of_every_answer_is_scored_once(prepared, style, length, layout):
    chance = random.Random(0)

    def text(letters):
        return "".join(chance.choices(letters, k=chance.choice([1, 2, 3, 5, 8, 70])))

    turns = [[text(letters) for letters in ["01", "ABCDEFG"] * count] for count in (1, 2, 5, 9)]
    data = prepared([chat(*texts, system=text("xy")) for texts in turns], style and styled_template(style))
    found, end = examples(data, length, **layout), data.template.spelt(data.template.end_ids[:1])
    scored, expected = "".join("".join(example[1::2]) for example in found), [t for ts in turns for t in ts[1::2]]
    assert scored.count(end) == len(expected) and sorted(scored.replace(end, "")) == sorted("".join(expected))
    assert examples.bytes == len("".join(expected))
    assert "text_as_pairs" not in layout or {len(example) for example in found} == {2}


def test_a_system_turn_that_the_template_folds_into_the_first_question_is_in_every_piece(prepared):
    found = examples(prepared([chat(*"aAbBcCdDeEfF", system="RULE")], styled_template("gemma3")), 64)
    assert len(found) > 1 and all(example[0].startswith("<bos><start_of_turn>user\nRULE\n\n") for example in found)


def test_answers_come_with_what_they_answer_and_can_be_spread(prepared):
    cache = prepared([{"prompt": "p", "completion": "r"}, {"text": "d"}, chat(*"aAbBcC")]).train
    assert [(answer.context, answer.text) for answer in answers(cache, 2)] == [("p", "r"), ("a | A | b", "B")]
    assert [answer.text for answer in answers(cache, 99)] == list("rABC")


@pytest.mark.parametrize("roles", ["u", "suatau", "au"])
@pytest.mark.parametrize("has_roles", [True, False])
def test_the_jinja_form_of_reloom_templates_renders_the_same_prompt(prepared, byte_tokenizer, has_roles, roles):
    template = prepared([chat("q", "a")]).template if has_roles else plain_template("pairs", byte_tokenizer)
    names = {name[0]: name for name in ("system", "user", "assistant", "tool")}
    messages = [Message(names[letter], f" {letter}\n") for letter in roles]
    variables = {"messages": [message._asdict() for message in messages], "add_generation_prompt": True}
    for system in ("", "It's \\ é🙂\n{{ x }}"):
        given = template.with_system(system)
        assert render(given.jinja(byte_tokenizer.token_name), variables) == given.spelt(given.frame(messages).ids)
