import json

import pytest

from reloom.cli.main import main
from reloom.data.measures import SequenceFormat
from reloom.data.options import TokenizerOptions
from reloom.data.templates import plain_template
from reloom.data.templates.plain import RoleTemplate
from reloom.data.tokenizer import train_tokenizer
from tests.formats.samples import refusal
from tests.generation.models import lively_model, save

LONG = "word " * 2000


@pytest.fixture
def inspect(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def inspect(*arguments, **files):
        for name, examples in files.items():
            records = [{"prompt": e[0], "completion": e[1]} if isinstance(e, tuple) else e for e in examples]
            (tmp_path / name).write_text("\n".join(map(json.dumps, records)))
        assert main(["inspect", "-json", *map(str, arguments)]) == 0
        out, inspect.said = capsys.readouterr()
        return json.loads(out)

    return inspect


def test_duplicates_and_overlap(inspect):
    train = [("a", "1"), ("A ", "1"), ("a", "2"), *({"text": LONG + end} for end in "xyx")]
    result = inspect("-summary", "train", "-val", "val", train=train, val=[("a", "2"), ("b", "3")])
    assert (result["examples"], result["pairs"], result["documents"]) == ([], 3, 3)
    assert (result["duplicates"], result["overlap"]["examples"]) == (2, [1, 2])
    assert "2 of 6 examples (33.3%)" in inspect.said and "holds 1 of 2 examples of val" in inspect.said
    assert "duplicates" not in inspect("train", "-limit", 1)
    assert inspect("train", "-limit", 1, "-val", "val")["duplicates"] == 2


def test_tokens_are_those_of_training(inspect, monkeypatch):
    tokenizer = train_tokenizer(["x"], TokenizerOptions(vocab_size=262))  # One token a byte.
    monkeypatch.setattr("reloom.cli.inspect._sequence_format", lambda *_: SequenceFormat(template, 10))
    template = plain_template("pairs", tokenizer)
    tokens = inspect("-dir", "m", "a", a=[("ab", "c"), ("abcd", "efgh"), ("abcdefgh", "ij"), {"text": "abc"}])["tokens"]
    lengths = {"shortest": 5, "median": 6, "p90": 13, "p99": 13, "longest": 13}
    cuts = {"too_long": 1, "cut_contexts": 1, "cut_context_tokens": 2}
    assert tokens == {"total": 35, "scored": 14, "max_length": 10, **lengths, **cuts}
    template = RoleTemplate(tokenizer)
    talk = [{"role": ("user", "assistant")[i % 2], "content": "ab"} for i in range(4)]
    tokens = inspect("-dir", "m", "-summary", "a", a=[{"messages": talk}])["tokens"]
    assert (tokens["total"], tokens["scored"], tokens["split_conversations"]) == (14, 6, 1)


def test_the_length_is_the_models_unless_one_is_given(inspect, tmp_path, capsys):
    model = save(lively_model(), tmp_path / "m")
    assert inspect("-dir", model, "a", a=[("a", "b")])["tokens"]["max_length"] == 48
    assert inspect("-dir", model, "a", "-max_length", 9)["tokens"]["max_length"] == 9
    assert "Give -dir too" in refusal(capsys, "inspect", "a", "-max_length", "9")
