"""Kinds of file that need more than their keys' names: each is read rightly, or stops with flags that work."""

import gzip
import json
import random
import re
import shlex
from pathlib import Path

import pytest

from reloom.cli.main import main
from reloom.data.readers.tables import MAX_COLUMNS
from reloom.errors import UserError
from tests.data.test_readers import jsonl, table, turns

ONE, TWO = [("q", "a")], [("q", "a"), ("q | a | r", "b")]
QUIZ, WOODS = [("q\nA. Oak\nB. Tin", "B")], ["Oak", "Tin"]
INPUTS = Path(__file__).parent / "inputs"


def rated(key, *values):
    return jsonl(*[{"prompt": "q", "response": text, key: value} for text, value in zip("abc", values, strict=False)])


READ = {
    "text.jsonl": (jsonl({"question": "q", "choices": WOODS, "answer": "tin"}), QUIZ),
    "lettered.jsonl": (jsonl({"Question": "q", "Options": ["(a) Oak", "(b) Tin"], "correct_answer": "(b)"}), QUIZ),
    "object.jsonl": (jsonl({"question": "q", "options": {"A": "Oak", "B": "Tin"}, "answer_idx": "B"}), QUIZ),
    "arc.jsonl": (jsonl({"question": "q", "choices": {"text": WOODS, "label": ["1", "2"]}, "answerKey": "2"}), QUIZ),
    "index.jsonl": (jsonl({"question": "q", "answers": WOODS, "correctIndex": 1}), QUIZ),
    "marked.jsonl": (jsonl({"q": "q", "options": [{"text": t, "is_correct": t == "Tin"} for t in WOODS]}), QUIZ),
    "endings.jsonl": (jsonl({"ctx": "q", "endings": WOODS, "label": "2"}), QUIZ),
    "article.jsonl": (jsonl({"article": "p", "question": "q", "options": WOODS, "answer": "B"}),
                      [("p\n\n" + QUIZ[0][0], "B")]),
    "explained.jsonl": (jsonl({"question": "q", "options": WOODS, "answer": "B. Tin, as oak is a wood."}),
                        [(QUIZ[0][0], "B. Tin, as oak is a wood.")]),
    "sums.csv": (table([("question", "choices", "answer"), ("q", "['1', '0']", 1), ("r", "['7', '8']", 0)]),
                 [("q\nA. 1\nB. 0", "B"), ("r\nA. 7\nB. 8", "A")]),
    "letters.csv": (table([("Question", "A", "B", "C", "Key"), ("q", *WOODS, "", "b")]), QUIZ),
    "named.csv": (table([("question", "Option 1", "Option 2", "Correct option"), ("q", *WOODS, "Option 2")]), QUIZ),
    "opa.csv": (table([("question", "opa", "opb", "cop"), ("q", *WOODS, 2)]), QUIZ),
    "cell.csv": (table([("question", "options", "answer"), ("q", "a) Oak, b) Tin", "b")]), QUIZ),
    "mmlu.csv": (table([("Why?", *WOODS, "Ash", "B")]), [("Why?\nA. Oak\nB. Tin\nC. Ash", "B")]),
    "settings.jsonl": (jsonl({"prompt": "q", "options": {"temperature": 1}, "response": "a"}), ONE),
    "intent.json": (json.dumps({"intents": [{"intent": "x", "text": ["q", "r"], "responses": ["a"], "context": [""]},
                                            {"intent": "none", "patterns": [], "responses": ["b"]}]}),
                    [*ONE, ("r", "a")]),
    "by-name.json": (json.dumps({n: {"patterns": ["q"], "responses": ["a"]} for n in ("hello", "bye")}), ONE * 2),
    "tagged.jsonl": (jsonl({"tag": "x", "questions": ["q", "r"], "answers": ["a", "b"]}),
                     [*ONE, ("q", "b"), ("r", "a"), ("r", "b")]),
    "rasa.yml": ("nlu:\n- intent: a\n  examples: |\n    - q\n    - [r](city)\n", [*ONE, ("r", "a")]),
    "list.yaml": ("- q: q\n  a: &same 1.50\n  input: null\n- {q: No, a: *same}\n", [("q", "1.50"), ("No", "1.50")]),
    "documents.yaml": ("q: q\na: a\n---\nq: q\na: a\n", ONE * 2),
    "pairs.yml": ("conversations:\n- [q, a]\n- [q, a]\n", ONE * 2),
    "map.yml": ("Why?: So.\nHow?: Thus.\n", [("Why?", "So."), ("How?", "Thus.")]),
    "thumbs.jsonl": (rated("user_feedback", "👍🏽", "Thumbs-Down"), ONE),
    "vote.jsonl": (rated("vote", "up", "down"), ONE),
    "helpful.jsonl": (rated("wasHelpful", 1.0, 0.0), ONE),
    "flagged.jsonl": (rated("flagged", False, True), ONE),
    "status.jsonl": (rated("status", "approved", "rejected"), ONE),
    "nested.jsonl": (rated("meta", {"rating": "good"}, {"rating": "bad"}), ONE),
    "topics.csv": (table([("Q", "A", "label"), *[("q", "a", n // 1000) for n in range(2001)]]), ONE * 2001),
    "subjects.jsonl": (rated("subset", "billing", "testing", "delivery"), [("q", text) for text in "abc"]),
    "magpie.jsonl": (jsonl({"instruction": "q", "response": "a", "knowledge": "One must know some sums."}), ONE),
    "book.csv": (table([("chapter", "text"), (1, "d"), (1, "e"), (2, "f")]), ["d", "e", "f"]),
    "one-rating.jsonl": (rated("rating", 5), ONE),
    "corpus.csv": (table([("text", "url", "lang"), ("d", "x", "en"), ("e", "y", "de")]), ["d", "e"]),
    "prompted.jsonl": (jsonl({"prompt": "<|user|>\nq</s>\n<|assistant|>\n", "completion": "a</s>"}), ONE),
    "about.jsonl": (jsonl({"text": "Write <|user|>, then <|assistant|>."}), ["Write <|user|>, then <|assistant|>."]),
    "chatml.txt": ("<|im_start|>user\nq<|im_end|>\n<|im_start|>assistant\na<|im_end|>\n\n" * 2, ONE * 2),
    "server.txt": ("2025-03-04 09:10:00 - INFO: up\n" * 3, ["2025-03-04 09:10:00 - INFO: up\n" * 3]),
}  # fmt: skip


@pytest.mark.parametrize("name", READ)
def test_a_file_with_one_reading(name, write, read):
    content, expected = READ[name]
    assert read(write(name, content)) == expected


@pytest.mark.parametrize(
    ("start", "asked", "answered"),
    [
        ("<|begin_of_text|>", "<|start_header_id|>user<|end_header_id|>\n\n{}<|eot_id|>",
         "<|start_header_id|>assistant<|end_header_id|>\n\n{}<|eot_id|>"),
        ("<bos>", "<start_of_turn>user\n{}<end_of_turn>\n", "<start_of_turn>model\n{}<end_of_turn>\n"),
        ("", "<s>[INST] {} [/INST]", " {} </s>"),
        ("", "<|user|>\n{}<|end|>\n", "<|assistant|>\n{}<|end|>\n"),
        ("<｜begin▁of▁sentence｜>", "<｜User｜>{}", "<｜Assistant｜>{}<｜end▁of▁sentence｜>"),
        ("", "<|start|>user<|message|>{}<|end|>", "<|start|>assistant<|channel|>final<|message|>{}<|return|>"),
        ("", "### Human: {}", "### Assistant: {}"),
        ("Below is an instruction. Complete the request.\n\n", "### Instruction:\n{}\n\n", "### Response:\n{}\n\n"),
        ("", "USER: {} ", "ASSISTANT: {}</s>"),
        ("", "User: {}\n", "Assistant: {}\n"),
    ],
)  # fmt: skip
def test_rendered_text_is_a_conversation(start, asked, answered, write, read):
    text = start + ((asked + answered) * 2).format(*"qarb")
    assert read(write("a.jsonl", jsonl({"text": "d"}, {"text": text}))) == ["d", *TWO]
    assert read("a.jsonl", columns="text") == ["d", text]


SAID = [("Ann Lee", "q"), ("Bob", "a"), ("Ann Lee", "é\nr"), ("Bob", "b")]
CHATTED = [("q", "a"), ("q | a | é\nr", "b")]


@pytest.mark.parametrize(
    "line",
    [
        "[04.03.25, 09:10:00] {}: {}", "3/4/25, 9:10\u202fPM - {}: {}", "04/03/2025 09:10 - {}: {}",
        "4/3/25, 9:10 p. m. - {}: {}", "2025-03-04, 09:10 - {}: {}", "[4.3.2025 klo 9.10.00] {}: {}",
        "[09:10, 04/03/2025] {}: {}", "2025. 3. 4. 오후 9:10, {} : {}", "2025년 3월 4일 오전 9:10, {} : {}",
        "[{}] [오후 9:10] {}", "09:10\t{}\t{}", "[09:10] <{}> {}",
    ],
)  # fmt: skip
def test_a_messenger_s_log_is_a_script(line, write, read):
    lines = [line.format(*said) for said in [*SAID, ("Bob", "<Media omitted>")]]
    write("a.txt", "\n".join(["Chat with Bob", *lines]))
    assert read("a.txt", assistant="Bob") == CHATTED


def test_a_messenger_s_json_is_a_script(write, read):
    telegram = [{"type": "message", "date": "", "from": who, "text": [{"text": text}]} for who, text in SAID]
    meta = [{"sender_name": who, "timestamp_ms": n, "content": text.encode().decode("latin-1")}
            for n, (who, text) in enumerate(SAID)]  # fmt: skip
    for messages in ([{"type": "service", "text": ""}, *telegram], meta[::-1]):
        assert read(write("a.json", json.dumps({"messages": messages})), assistant="Bob") == CHATTED


A, B, C = ([("q", text)] for text in "abc")
LABELLED, TEXTS = [("so good", "1"), ("so bad", "0"), ("so fine", "1")], ["so good", "so bad", "so fine"]
# A file, what each flag that is offered gives, and what a stored run goes on with.
AMBIGUOUS = {
    "stars.jsonl": (rated("Stars", 5, 1, 4.0), {"-keep Stars=4,5": A + C, "-ignore Stars": A + B + C}, A + B + C),
    "score.jsonl": (rated("quality_score", 0.9, 0.1, 0.5),
                    {"-keep 'quality_score>=0.5'": A + C, "-ignore quality_score": A + B + C}, A + B + C),
    "late.csv": (table([("q", "a", "label"), *[("q", "a", 1)] * 1500, ("q", "b", 0)]),
                 {"-keep label=1": A * 1500, "-ignore label": A * 1500 + B}, A * 1500 + B),
    "two.jsonl": (jsonl({"problem": "q", "solution": "b", "answer": "a"}),
                  {"-columns problem,answer": A, "-columns problem,solution": B}, A),
    "variants.jsonl": (jsonl({"prompt": "q", "response_a": "a", "response_b": "b"}),
                       {"-columns prompt,response_a": A, "-columns prompt,response_b": B}, None),
    "grounds.jsonl": (jsonl({"article": "It is a wood.", "question": "q", "answer": "a"}),
                      {"-columns article+question,answer": [("It is a wood.\n\nq", "a")], "-ignore article": A}, A),
    "count.jsonl": (jsonl({"question": "q", "choices": WOODS, "answer": 1}),
                    {"-count_from 0": QUIZ, "-count_from 1": [(QUIZ[0][0], "A")]}, QUIZ),
    "classes.csv": (table([("Text", "is spam"), *LABELLED]),
                    {"-columns 'Text,is spam'": LABELLED, "-columns Text": TEXTS}, TEXTS),
    "first.csv": (table([("sentiment", "review"), *[row[::-1] for row in LABELLED]]),
                  {"-columns review,sentiment": LABELLED, "-columns review": TEXTS}, None),
    "bare.tsv": (table([row[::-1] for row in LABELLED], delimiter="\t"),
                 {"-columns 1,2": [row[::-1] for row in LABELLED], "-columns 2,1": LABELLED, "-columns 2": TEXTS},
                 [row[::-1] for row in LABELLED]),
    "prose.txt": ("Why?;So.\n" * 3, {"-format csv": [("Why?", "So.")] * 3, "-format text": ["Why?;So.\n" * 3]},
                  ["Why?;So.\n" * 3]),
    "chat.txt": ("[9:10] Ann Lee: q\n[9:11] Bob: a\n",
                 {"-assistant 'Ann Lee'": [("", "q")], "-assistant Bob": A, "-columns text": ["q", "a"]},
                 ["[9:10] Ann Lee: q\n[9:11] Bob: a\n"]),
    "play.csv": (table([("speaker", "line"), ("Ann", "q"), ("Bob", "a")]),
                 {"-turns speaker,line -assistant Ann": [("", "q")], "-turns speaker,line -assistant Bob": A,
                  "-columns line": ["q", "a"]}, None),
    "turns.yaml": ("- {role: user, content: q}\n- {role: assistant, content: a}\n",
                   {"-turns role,content": A, "-columns content": ["q", "a"]}, None),
    "export.json": (json.dumps({"messages": [{"type": "message", "date": "", "from": who, "text": [{"text": text}]}
                                             for who, text in (("Ann", "q"), ("Bob", "a"))]}),
                    {"-assistant Ann": [("", "q")], "-assistant Bob": A, "-columns text": ["q", "a"]}, None),
    "faq.csv": (table([("Kategorie", "Frage", "Antwort"), *[("K", "Was?", "Das.")] * 3]),
                {"-columns Frage,Antwort": [("Was?", "Das.")] * 3, "-columns Kategorie,Frage": [("K", "Was?")] * 3,
                 "-columns Frage,Kategorie": [("Was?", "K")] * 3, "-columns Antwort": ["Das."] * 3}, None),
    "topics.tsv": ("K\tWhy?\tSo.\n" * 2,
                   {"-columns 2,3": [("Why?", "So.")] * 2, "-columns 1,2": [("K", "Why?")] * 2,
                    "-columns 2,1": [("Why?", "K")] * 2, "-columns 3": ["So."] * 2,
                    "-turns 1,2 -assistant K": [("", "Why?\nWhy?")]}, [("K", "Why?")] * 2),
    "roles.jsonl": (jsonl({"messages": turns("q", "a", roles=("patient", "doctor"))}),
                    {"-assistant patient": [("", "q")], "-assistant doctor": A}, None),
    "lists.json": (json.dumps({"test": [{"q": "q", "a": "b"}], "train": [{"q": "q", "a": "a"}]}),
                   {"-ignore test": A, "-ignore train": B}, None),
}  # fmt: skip


@pytest.mark.parametrize("name", AMBIGUOUS)
def test_each_flag_that_a_refusal_offers_gives_its_reading(name, write, read, capsys):
    content, readings, stored = AMBIGUOUS[name]
    assert main(["inspect", write(name, content)]) == 2
    out, err = capsys.readouterr()
    assert not out and re.findall(r"(?m)^  to .*?: (-.*)$", err) == list(readings)
    for flags, expected in readings.items():
        assert main(["inspect", name, *shlex.split(flags)]) == 0
        records = map(json.loads, capsys.readouterr().out.splitlines())
        assert [record.get("text") or tuple(record.values()) for record in records] == expected
    if stored:
        assert read(name, guess=True) == stored


def test_a_flag_that_is_offered_keeps_what_was_given(write, read):
    write("a.csv", table([("q", "a", "lang", "score"), ("q", "a", "en", 9), ("q", "b", "en", 2), ("q", "c", "de", 9)]))
    with pytest.raises(UserError, match="-keep lang=en,score=9"):
        read("a.csv", keep="lang=en")
    assert read("a.csv", keep="lang=en,score=9") == A
    assert read(write("b.csv", table([("q", "answer"), *A, *B, *A])), keep="answer=a") == A * 2


def test_a_row_like_one_that_was_learnt_is_still_judged(write, read):
    rows = map(str.split, ["a up train en", "b down train en", "b up test en", "b up train de"] * 3)
    write("a.csv", table([("q", "a", "thumbs", "split", "lang"), *[("q", *row) for row in rows]]))
    assert read("a.csv", keep="lang=en") == A * 3


def test_a_stored_run_goes_on_with_an_answer_that_names_no_option(write, read):
    write("a.jsonl", jsonl({"question": "q", "options": WOODS, "answer": "Ash"}))
    with pytest.raises(UserError, match=r"names none of the options.*-columns question,answer"):
        read("a.jsonl")
    assert read("a.jsonl", guess=True) == [(QUIZ[0][0], "Ash")]


def test_a_program_s_settings_in_a_folder_stay_text(write, read):
    write("all/ci.yml", "jobs: 2\n")
    assert read("all") == ["jobs: 2\n"]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("a: [b\n", "line 2: this is not valid YAML"),
        ("[" * 5000, "nest"),
        ("q: a\nq: b\n", "comes twice"),
        ("a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60)), "limit"),
    ],
    ids=["broken", "deep", "repeated", "aliases"],
)
def test_yaml_that_cannot_be_read(content, cause, write, read):
    with pytest.raises(UserError, match=cause):
        read(write("a.yml", content))


def test_the_limit_on_columns(write, read):
    def wide(count):
        return write("a.csv", table([("q", "a", *(f"c{n}" for n in range(count - 2))), ("q", *"a" * (count - 1))]))

    assert read(wide(MAX_COLUMNS)) == ONE
    with pytest.raises(UserError, match="20,000 columns, and the limit is 10,000"):
        read(wide(20_000))


def test_a_tab_in_a_response_does_not_cut_it_in_silence(write, read):
    with pytest.raises(UserError, match=r"line 3: it has 3 cells.*-columns"):
        read(write("a.txt", "Why?\tSo.\n" * 2 + "How?\tLike\tthis.\n"))
    assert read("a.txt", columns="1,2")[-1] == ("How?", "Like")


def test_any_bytes_give_examples_or_a_user_error(write, read):
    samples = [(name, case[0].encode()[:600]) for name, case in (READ | AMBIGUOUS).items()]
    samples += [(p.name, p.read_bytes()) for p in sorted(INPUTS.rglob("*.*")) if p.stat().st_size < 900]
    flags = [{}] * 6 + [{"skip_bad_lines": True}, {"assistant": "Bob"}, {"columns": "1,2"}, {"turns": "1,2"}]
    draw, refused = random.Random(0), 0
    for _ in range(1500):
        name, data = draw.choice(samples)
        for _ in range(draw.randint(1, 3)):
            start, other = draw.randint(0, len(data)), draw.choice(samples)[1]
            piece = draw.choice([draw.randbytes(1), other[(at := draw.randrange(len(other))) : at + 30], b""])
            data = data[:start] + piece + data[start + draw.choice([0, 1, 8]) :]
        name = draw.choice([name] * 4 + ["a.txt", "a.csv", "a.yml", "a.json"])
        try:
            assert read(write(name, gzip.compress(data) if draw.random() < 0.05 else data), **draw.choice(flags))
        except UserError as error:
            refused += 1
            assert name in str(error)
    assert 100 < refused < 1400
