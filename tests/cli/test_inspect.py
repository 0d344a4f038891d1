import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from reloom.cli.main import main
from tests.generation.models import lively_model, save
from tests.runs import train_tiny

INPUTS = Path(__file__).parents[1] / "data" / "inputs"
EXPECTED = json.loads((INPUTS / "expected.json").read_bytes())
RECORDS = json.loads((INPUTS / "records" / "expected.json").read_bytes())
LAYOUTS = json.loads((INPUTS / "layouts" / "expected.json").read_bytes())
CLEAN = EXPECTED["clean.txt"]["examples"]


def inspect(capsys, *arguments):
    status = main(["inspect", *map(str, arguments)])
    out, err = capsys.readouterr()
    return status, [json.loads(line) for line in out.splitlines()], err


@pytest.mark.parametrize("name", EXPECTED)
def test_files_as_users_save_them(name, capsys):
    status, examples, err = inspect(capsys, INPUTS / name)
    case = EXPECTED[name]
    if "error" in case:
        assert status == 2
        assert all(part in err.replace(str(INPUTS), "") for part in case["error"])
    else:
        assert (status, examples) == (0, CLEAN if case["examples"] == "clean" else case["examples"])


@pytest.mark.parametrize("name", RECORDS | LAYOUTS)
def test_records_as_data_sets_lay_them_out(name, capsys):
    folder, case = ("records", RECORDS[name]) if name in RECORDS else ("layouts", LAYOUTS[name])
    name = case.get("file", name)
    status, examples, err = inspect(capsys, *case.get("flags", []), INPUTS / folder / name)
    assert (status, examples) == ((2, []) if "error" in case else (0, case["examples"]))
    said = err.replace(str(INPUTS), "").replace(name, name * ("error" in case))
    assert all(part in said for part in case.get("error", case.get("note_contains", [])))


def test_it_shows_what_became_of_each_key(capsys):
    rows = [line.split() for line in inspect(capsys, INPUTS / "records" / "instances.jsonl")[2].splitlines()]
    assert ["instances.output", "response", "3"] in rows and ["id", "ignored", "3"] in rows
    [result] = inspect(capsys, "-json", INPUTS / "records" / "kto.jsonl")[1]
    assert result["keys"]["label"] == {"label": 4}


def test_it_says_what_it_ignored(capsys):
    err = inspect(capsys, INPUTS / "third-column.txt")[2]
    assert "column 3 is ignored" in err
    assert "4 pairs" in err


def test_the_flags_that_errors_offer_work(capsys):
    assert inspect(capsys, INPUTS / "cp949.txt", "-encoding", "cp949")[1][0]["context"] == "안녕하세요"
    status, examples, err = inspect(capsys, INPUTS / "broken.jsonl", "-skip_bad_lines")
    assert (status, examples[:2]) == (0, CLEAN[:2])
    assert "Bad lines skipped: 1" in err
    assert list(inspect(capsys, INPUTS / "missing-tab.txt", "-format", "text")[1][0]) == ["text"]


@pytest.mark.parametrize("limit", [0, 2, 4, 9])
def test_limit_and_json(limit, capsys):
    assert inspect(capsys, INPUTS / "clean.txt", "-limit", limit)[1] == CLEAN[:limit]
    [result] = inspect(capsys, INPUTS / "clean.txt", "-limit", limit, "-json")[1]
    assert (result["examples"], result["pairs"], result["complete"]) == (CLEAN[:limit], min(limit, 4), limit >= 4)


def test_a_long_document_is_one_line(tmp_path, capsys):
    text = 'A "line"\u2028of\x85prose.\n' * 2000
    (tmp_path / "book.txt").write_bytes(text.encode())
    assert inspect(capsys, tmp_path / "book.txt")[1] == [{"text": text}]


def test_it_works_in_an_ascii_locale_and_imports_no_jax(tmp_path):
    path = tmp_path / "내 자료, 1.txt"
    path.write_bytes((INPUTS / "clean.txt").read_bytes())
    program = (
        "import sys; from reloom.cli.main import main; assert main() == 0;"
        "assert not {'jax', 'trax', 'gin', 'tensorflow'} & set(sys.modules)"
    )
    environment = {**os.environ, "LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)
    done = subprocess.run([sys.executable, "-c", program, "inspect", path], env=environment, capture_output=True)
    assert done.returncode == 0, done.stderr
    assert [json.loads(line) for line in done.stdout.splitlines()] == CLEAN


def test_messages_shows_roles_and_what_is_scored(tmp_path, capsys):
    turns = [
        ("system", "Be brief.", 1),
        ("human", "Hi", 1),
        ("gpt", "Yo", 0),
        ("observation", "3", 1),
        ("gpt", "3.", 1),
    ]
    talk = {"conversations": [{"from": role, "value": text, "weight": weight} for role, text, weight in turns]}
    records = [talk, {"prompt": "Why?", "completion": "So."}, {"text": "A book."}]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, records)))
    _, (first, second, third), err = inspect(capsys, "-messages", tmp_path / "a.jsonl")
    assert [message["role"] for message in first["messages"]] == ["system", "user", "assistant", "tool", "assistant"]
    assert [message["content"] for message in first["messages"] if message["scored"]] == ["3."]
    assert second["messages"][1] == {"role": "assistant", "content": "So.", "scored": True}
    assert third == {"text": "A book."} and "1 conversation and 1 pair and 1 document" in err


def test_a_model_without_roles_shows_each_answer_as_a_pair(tmp_path, capsys):
    talk = [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate("abcd")]
    (tmp_path / "a.jsonl").write_text(json.dumps(talk))
    _, examples, _ = inspect(capsys, "-dir", save(lively_model(), tmp_path / "m"), "-system", "S", tmp_path / "a.jsonl")
    assert examples == [{"text": "<start>S | a<sep>⟦b<end>⟧"}, {"text": "<start>S | a | b | c<sep>⟦d<end>⟧"}]


@pytest.mark.integration
def test_a_run_on_conversations_is_shown_and_prompted_with_its_roles_and_system_turn(tmp_path, capsys):
    talk = [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(["a", "b", "c", "d"])]
    data, run = tmp_path / "a.jsonl", tmp_path / "run"
    data.write_text(json.dumps(talk) + '\n{"text": "A book."}')
    train_tiny(run, "gpt2", "-train", data, "-val", data, "-steps", 1, gin="data.system = 'S'")
    assert [example["text"] for example in inspect(capsys, "-dir", run, data)[1]] == [
        "<start><start>S<start>a<sep>⟦b<end>⟧<start>c<sep>⟦d<end>⟧",
        "<start>⟦A book.<end>⟧",
    ]
    for flags, opening in (([], "<start><start>S"), (["-system", "T"], "<start><start>T"), (["-system", ""], "")):
        assert main(["chat", "-dir", str(run), "-prompt", "a", "-max_tokens", "1", "-json", *flags]) == 0
        assert json.loads(capsys.readouterr().out)["completions"][0]["prompt"] == f"{opening}<start>a<sep>"


@pytest.mark.parametrize("has_model", [False, True])
def test_a_summary_says_all_that_the_examples_do(has_model, tmp_path, capsys):
    call = {"role": "assistant", "content": "a", "reasoning": "Hm.", "tool_calls": [{"name": "f", "arguments": {}}]}
    record = {"messages": [{"role": "user", "content": "q"}, call], "tools": [{"name": "f"}], "id": 1}
    (tmp_path / "a.jsonl").write_text(json.dumps(record))
    flags = [tmp_path / "a.jsonl", "-json", *(["-dir", save(lively_model(), tmp_path / "m")] if has_model else [])]
    [summary], [full] = (inspect(capsys, *flags, *more)[1] for more in (["-summary"], []))
    assert summary["notes"] == full["notes"]
    assert any("'tools'" in note for note in summary["notes"][1:]) != has_model  # A model is shown them.
