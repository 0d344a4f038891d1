import bz2
import csv
import gzip
import io
import json
import lzma

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from reloom.data.readers import files
from reloom.errors import UserError

PAIRS = [("Where is it?", "Here, of course."), ("안녕?", 'Say "hi".'), ("And 3?", "Three!"), ("Why not?", "So.")]
TABS = "".join(f"{context}\t{response}\n" for context, response in PAIRS)


def table(rows, **dialect):
    out = io.StringIO()
    csv.writer(out, **dialect).writerows(rows)
    return out.getvalue()


def jsonl(*records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


RECORDS = [{"question": context, "answer": response} for context, response in PAIRS]
HEADED = [("question", "answer"), *PAIRS]
SAME_PAIRS = {
    "old-mac.txt": TABS.replace("\n", "\r"),
    "no-mark-le.txt": TABS.encode("utf-16-le"),
    "no-mark-be.txt": TABS.encode("utf-16-be"),
    "utf32.txt": TABS.encode("utf-32"),
    "dos-end.txt": TABS + "\x1a",
    "pairs.txt.gz": gzip.compress(TABS.encode("utf-16")),
    "pairs.csv.bz2": bz2.compress(table(PAIRS).encode()),
    "xz-without-ending": lzma.compress(TABS.encode()),
    "title.txt": "My pairs\n\n" + TABS,
    "comment.txt": "# made on Monday\n" + TABS,
    "ids.tsv": table([(i, *pair) for i, pair in enumerate(PAIRS)], delimiter="\t"),
    "all-quoted.tsv": table(PAIRS, delimiter="\t", quoting=csv.QUOTE_ALL),
    "joined.csv": ("\ufeff" + table(HEADED[:3])) + ("\ufeff" + table([HEADED[0], *PAIRS[2:]])),
    "no-header.csv": table(PAIRS),
    "no-header-extra.csv": table([(*pair, "a note") for pair in PAIRS]),
    "unknown-header.csv": table([("Frage", "Antwort"), *PAIRS], delimiter=";"),
    "unknown-header-ids.csv": table([("nr", "de", "en"), *[(i, *pair) for i, pair in enumerate(PAIRS)]]),
    "wordy-header.tsv": table([("Bot reply", "User question"), *[pair[::-1] for pair in PAIRS]], delimiter="\t"),
    "sep-line.csv": "sep=;\n" + table(HEADED, delimiter=";"),
    "wide-title.csv": table([("Exported", "2024-01-01"), (), *HEADED]),
    "margin.csv": table([("", *row, "") for row in HEADED]),
    "spaced.csv": "".join(", ".join(table([[cell]]).strip() for cell in row) + "\n" for row in HEADED),
    "csv-named.txt": table(HEADED),
    "csv-named.tsv": table(PAIRS, delimiter=";"),
    "jsonl-named.txt": jsonl(*RECORDS),
    "array.json": json.dumps(RECORDS),
    "pretty-array.json": json.dumps(RECORDS, indent=2),
    "pretty-records.jsonl": "\n".join(json.dumps(record, indent=2) for record in RECORDS),
    "wrapped.json": json.dumps({"version": 1, "data": RECORDS}),
}


@pytest.mark.parametrize("name", SAME_PAIRS)
def test_ordinary_forms_give_the_same_pairs(name, write, read):
    assert read(write(name, SAME_PAIRS[name])) == PAIRS


@pytest.mark.parametrize(
    "pairs",
    [
        [('"Hello," she said.', 'He said "no"'), ('"Quoted whole"', "x")],
        [('"Opens', "a"), ("b", "c"), ('closes"', "d")],
        [('"Opens', 'closes"'), ("b", "c")],
        [("question 0", "answer 0"), ("question 1", "answer 1")],
        [("Hello", "Hi"), *PAIRS],
        [("hot", "cold"), ("input", "output"), ("up", "down")],
        [(" padded ", " kept\x0c\u2028 "), ("/n", "\\n")],
    ],
)
def test_tab_pairs_are_not_second_guessed(pairs, write, read):
    assert read(write("a.txt", "".join(f"{context}\t{response}\n" for context, response in pairs))) == pairs


def test_a_number_may_be_the_response(write, read):
    rows = "Two, in a word?\ttwo\tmaths\n1+1?\t2\tmaths\n2+2?\t4\tmaths\n"
    assert read(write("a.txt", rows)) == [("Two, in a word?", "two"), ("1+1?", "2"), ("2+2?", "4")]
    assert read(write("a.txt", "1+1?\t2\tmaths\n2+2?\t4\tmaths\n")) == [("1+1?", "2"), ("2+2?", "4")]


def test_ambiguous_quotes_are_reported_with_the_flag_that_drops_them(write, read):
    assert read(write("a.txt", '"Hi"\tthere\nso\tlong\n'))[0] == ('"Hi"', "there")
    assert "-format csv" in read.notes
    assert read("a.txt", format="csv")[0] == ("Hi", "there")


CELL = st.text(st.sampled_from('ab,;\t"\n 한'), min_size=1).filter(str.strip)


@settings(max_examples=150, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(pairs=st.lists(st.tuples(CELL, CELL), min_size=1, max_size=5), delimiter=st.sampled_from(",;\t"))
def test_whatever_the_csv_module_writes_is_read_back(pairs, delimiter, write, read):
    assert read(write("a.csv", table([("prompt", "completion"), *pairs], delimiter=delimiter))) == pairs


@pytest.mark.parametrize(
    "text",
    [
        "Contents\nOne\t1\nTwo\t9\n" + "It was dark, and late.\nThey\nleft.\n" * 9,
        "word " * 3000 + "\t" + "word " * 300_000,
        "한" * 10_000,
        "{Braces} open this.\n[So do] brackets.\n",
    ],
    ids=["contents", "one-line book", "no spaces", "braces"],
)
def test_prose_is_one_unchanged_document(text, write, read):
    assert read(write("a.txt", text)) == [text]
    assert "one document" in read.notes


def test_one_document_a_line(write, read):
    assert read(write("a.txt", "one\n\n two\tthree\n"), format="lines") == ["one", " two\tthree"]
    assert "Blank lines skipped: 1" in read.notes


def turns(*texts, roles=("user", "assistant")):
    return [{"role": roles[i % 2], "content": text} for i, text in enumerate(texts)]


@pytest.mark.parametrize(
    ("record", "columns", "expected"),
    [
        ({"text": "a\nb", "id": 3}, None, ["a\nb"]),
        ("just text", None, ["just text"]),
        ({"Question": "2+2?", "Answer": 4}, None, [("2+2?", "4")]),
        ({"input": "b", "output": "c", "instruction": "a"}, None, [("a\n\nb", "c")]),
        ({"instruction": "a", "input": "", "output": "c"}, None, [("a", "c")]),
        ({"question": "q?", "context": "passage", "answer": "a"}, None, [("passage\n\nq?", "a")]),
        ({"messages": turns("a", "b", "c", "d", "e")}, None, [("a", "b"), ("a | b | c", "d")]),
        ({"messages": [{"role": "system", "content": "s"}, *turns("a", "b")]}, None, [("s | a", "b")]),
        ({"messages": turns([{"type": "text", "text": "a"}], "b")}, None, [("a", "b")]),
        ({"conversations": [{"from": "human", "value": "a"}, {"from": "gpt", "value": "b"}]}, None, [("a", "b")]),
        ({"de": "ja", "en": "yes"}, "en,de", [("yes", "ja")]),
        ({"de": "ja", "en": "yes"}, "en", ["yes"]),
        ({"q": "a", "answers": {"text": ["b", "c"]}}, "q,answers.text.0", [("a", "b")]),
    ],
)
def test_json_records(record, columns, expected, write, read):
    assert read(write("a.jsonl", jsonl(record)), columns=columns) == expected


def test_a_long_conversation_keeps_its_last_turns(write, read):
    pairs = read(write("a.jsonl", jsonl({"messages": turns(*map(str, range(120)))})))
    assert pairs[-1] == (" | ".join(map(str, range(19, 119))), "119")
    assert "cut to their last 100 turns: 10" in read.notes


def test_columns_by_name_or_number(write, read):
    write("a.csv", "Title\nen,de,fr\nyes,ja,oui\nno way.,nein,non\n")
    assert read("a.csv", columns="FR, en") == [("oui", "yes"), ("non", "no way.")]
    assert "'de' is ignored" in read.notes
    assert read(write("b.txt", "a\tb\tc\n"), columns="3,1") == [("c", "a")]
    assert read(write("c.csv", 'label,text\n1,"a, b"\n')) == ["a, b"]


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl", "a.json"])
def test_records_that_cross_blocks(name, write, read, monkeypatch):
    monkeypatch.setattr(files, "BLOCK", 101)
    content = {"a.txt": TABS * 30, "a.jsonl": jsonl(*RECORDS * 30), "a.json": json.dumps(RECORDS * 30, indent=1)}[name]
    assert read(write(name, content.replace("\n", "\r\n"))) == PAIRS * 30


BAD_LINES = {
    "no-response.txt": (TABS + "Anyone?\t\n", 5, "response is empty"),
    "no-tab-first.txt": ("Anyone?\n" + TABS, 1, "no tab"),
    "bad-byte.txt": (TABS.encode() + b"caf\xe9\tx\n", 5, "-encoding"),
    "open-quote.csv": (table(HEADED[:2]) + 'a,"b\n' + table(PAIRS[1:]), 3, "not closed"),
    "stray-comma.csv": (table(HEADED) + "Well, why?,So.\n", 6, "3 cells"),
    "nested.jsonl": (jsonl(*RECORDS) + '{"a":' + "[" * 100_000 + "\n", 5, "more than 100 deep"),
    "surrogate.jsonl": (jsonl(*RECORDS) + '{"text": "\\ud83d"}\n', 5, "surrogate"),
    "keys.jsonl": (jsonl({"x": "a", "y": "b"}, *RECORDS), 1, "-columns"),
    "list-value.jsonl": (jsonl(*RECORDS, {"question": "a", "answer": ["b"]}), 5, "not text"),
    "unanswered.jsonl": (jsonl(*RECORDS, {"messages": turns("a")}), 5, "no assistant turn"),
    "number.jsonl": (jsonl(*RECORDS, [1]), 5, "not a JSON object"),
}


@pytest.mark.parametrize("name", BAD_LINES)
def test_a_bad_line_stops_the_run_or_is_counted(name, write, read):
    content, line, cause = BAD_LINES[name]
    with pytest.raises(UserError, match=f"{name}, line {line}: .*{cause}.*-skip_bad_lines"):
        read(write(name, content))
    assert read(name, skip_bad_lines=True) == PAIRS
    assert f": 1 (first in {name}, line {line})" in read.notes


def test_a_bad_byte_costs_a_document_only_that_byte(write, read):
    assert read(write("a.txt", b"one\ntw\xffo\n"), skip_bad_lines=True) == ["one\ntwo\n"]
    assert "line 2" in read.notes


def test_an_encoding_that_garbles_is_pointed_out(write, read):
    read(write("a.txt", "café\tthé\n"), encoding="cp1252")
    assert "looks like UTF-8" in read.notes


REFUSED = {
    "a.docx": (b"PK\x03\x04" + bytes(99), "Office"),
    "a.bin": (bytes(range(256)) * 16, "not text"),
    "cut.txt.gz": (gzip.compress(TABS.encode() * 50)[:-20], "cut short"),
    "bomb.txt.gz": (gzip.compress(b"a\tb\n" * (1 << 18)) * 40, "expands more than 200 times"),
    "unclear.csv": (table([("en", "de", "fr"), *[(*pair, "c'est") for pair in PAIRS]]), "line 1.*-columns"),
    "lone.tsv": ("Response\nIt is here.\n", "line 1"),
    "half.csv": ("id,question\n1,Why?\n2,How?\n", "line 1.*-columns"),
    "header-only.csv": ("question,answer\n", "no examples"),
    "cut.json": (json.dumps(RECORDS, indent=0)[:-2], "line 17: this is not valid JSON"),
    "deep.json": ('[{"a":' + "[" * 100_000, "nested"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_refusals_name_the_file_and_the_cause(name, write, read):
    content, cause = REFUSED[name]
    with pytest.raises(UserError, match=cause) as refusal:
        read(write(name, content))
    assert name in str(refusal.value)


def test_unknown_columns_are_refused_with_the_header(write, read):
    with pytest.raises(UserError, match="question, answer"):
        read(write("a.csv", table(HEADED)), columns="q1,a1")


@pytest.mark.parametrize("name", ["a.txt", "a.json"])
def test_the_limit_on_a_line(name, write, read, monkeypatch):
    monkeypatch.setattr(files, "MAX_LINE", 1 << 20)
    long = "x" * (2 << 20)
    write(name, f"a\tb\nc\t{long}\n" if name == "a.txt" else f'[\n{{"text": "{long}"}}]')
    with pytest.raises(UserError, match=r"line 2: .*limit.*-format text"):
        read(name)
    assert long in read(name, format="text")[0]
