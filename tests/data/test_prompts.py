"""Files without answers, as `predict` reads them."""

import json

import pytest

from reloom.data.examples import Message
from reloom.data.options import DataOptions
from reloom.data.readers.prompts import find_file, read_prompts
from reloom.errors import UserError

ONE, TWO = "Where is my card?", "Why was I charged, and when?"


def lines(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


@pytest.fixture
def read(tmp_path):
    def read(name, text, trained=None, **options):
        (tmp_path / name).write_text(text, encoding="utf-8")
        return read_prompts(find_file(str(tmp_path / name)), DataOptions(**options), trained)

    return read


@pytest.mark.parametrize(
    ("name", "text", "trained"),
    [
        ("a.csv", f'text\n{ONE}\n"{TWO}"\n', "text"),
        ("a.csv", f'\ufeffText\r\n{ONE}\r\n"{TWO}"\r\n', None),
        ("a.csv", f'id,question\n1,{ONE}\n2,"{TWO}"\n', None),
        ("a.csv", f'text,category\n{ONE},a\n"{TWO}",\n', None),
        ("a.csv", f'question,answer,split,rating\n{ONE},,test,1\n"{TWO}",b,train,5\n', None),
        ("a.csv", f"Nr;Name;Nachricht\n1;Ann;{ONE}\n2;Bo;{TWO}\n", "Nachricht"),
        ("a.csv", f'id,message\n1,{ONE}\n2,"{TWO}"\n', "text"),
        ("a.csv", f'{ONE}\n"{TWO}"\n', "text"),
        ("a.csv", f'text,category\n{ONE},a\n"{TWO}",b\n', "1"),
        ("a.tsv", f"a\t{ONE}\nb\t{TWO}\n", "2"),
        ("a.txt", f"{ONE}\ta\n{TWO}\tb\n", None),
        ("a.txt", f"{ONE}\n{TWO}\n", "text"),
        ("a.txt", f"{TWO}\n{TWO}\n{TWO}\n", None),
        ("a.jsonl", lines({"id": 1, "body": ONE}, {"id": 2, "body": TWO}), None),
        ("a.jsonl", lines({"mail": {"body": ONE}, "by": "x"}, {"mail": {"body": TWO}, "by": "y"}), "mail.body"),
        ("a.json", json.dumps({"data": [{"text": ONE}, {"text": TWO}]}), "text"),
        ("a.json", json.dumps([ONE, TWO]), None),
    ],
)
def test_only_the_texts_are_asked(read, name, text, trained):
    assert [row.prompt for row in read(name, text, trained)] == ([ONE, TWO] if ONE in text else [TWO] * 3)


def test_prompts_are_made_as_in_training(read):
    table = "id,body,title\n1,b,a\n2,,\n3,c,\n"
    assert [row.prompt for row in read("a.csv", table, "title+body")] == ["a\n\nb", None, "c"]
    assert [row.prompt for row in read("a.csv", table, "title+body", columns="body")] == ["b", None, "c"]
    turns = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    records = {"instruction": "a", "input": "b", "n": 1.5}, {"messages": turns[:1]}, {"messages": turns}
    rows = read("a.jsonl", lines(*records))
    assert [row.prompt for row in rows] == ["a\n\nb", (Message("user", "a"),), (Message("user", "a"),)]
    assert tuple(row.record for row in rows) == records


def test_a_heading_with_no_letter_is_kept(read):
    assert read("a.csv", f"№,text,text\n1,{ONE},x\n", "text")[0].record == {"№": "1", "text": ONE, "column 3": "x"}


def test_no_record_is_lost_in_silence(read):
    text = lines({"text": ONE}, {"other": 1}, {"text": TWO})
    with pytest.raises(UserError, match="line 2"):
        read("a.jsonl", text, "text")
    assert [row.prompt for row in read("a.jsonl", text, "text", skip_bad_lines=True)] == [ONE, None, TWO]
    with pytest.raises(UserError, match=r"line 3.*quotes"):
        read("a.csv", f"id,text\n1,{ONE}\n2,{TWO}\n3,{ONE}\n", "text")
    with pytest.raises(UserError, match=r"(?s)title\+body.*-columns body"):
        read("a.jsonl", lines({"body": ONE}), "title+body")
