"""Records as published data sets lay them out. The texts are model-written, and only the shapes are theirs."""

import json

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from reloom.data.corpus import Corpus
from reloom.data.notes import MAX_KEYS, Notes
from reloom.data.options import DataOptions
from reloom.data.readers.values import records_in
from reloom.errors import UserError
from tests.data.test_readers import jsonl, table, turns

ONE, TWO = [("q", "a")], [("q", "a"), ("q | a | r", "b")]


def said(*texts, roles=("human", "gpt")):
    return [{"from": roles[i % 2], "value": text} for i, text in enumerate(texts)]


def node(role, text, *replies, **more):
    return {"role": role, "text": text, "replies": list(replies), **more}


def exported(id, parent, role, text):
    message = {"id": id, "author": {"role": role}, "content": {"content_type": "text", "parts": [text]}, "weight": 1}
    return {"id": id, "message": message if role else None, "parent": parent, "children": ["x"]}


# A record, what it gives, and words of the notes.
RECORDS = {
    "dolly": ({"instruction": "q", "context": "p", "response": "a", "category": "c"}, [("q\n\np", "a")], "'category'"),
    "orca": ({"system_prompt": "s", "question": "q", "response": "a"}, [("s | q", "a")], "system turn from"),
    "instruction and question": ({"instruction": "i", "question": "q", "answer": "a"}, [("i\n\nq", "a")], ""),
    "instruction quotes question": ({"instruction": "say q", "question": "q", "answer": "a"}, [("say q", "a")], ""),
    "rendered alpaca": ({"instruction": "q", "output": "a", "prompt": "# q", "text": "# q a"}, ONE, "'text'"),
    "boolq": ({"question": "q", "passage": "p", "answer": False}, [("p\n\nq", "false")], ""),
    "maths": ({"problem": "q", "level": 1, "solution": "a"}, ONE, "'level'"),
    "maths with messages": ({"problem": "x", "solution": "y", "messages": turns("q", "a")}, ONE, "'solution'"),
    "system in both places": ({"system": "s", "messages": [{"role": "system", "content": "s"}, *turns("q", "a")]},
                              [("s | q", "a")], ""),
    "history of turns": ({"history": turns("q", "a"), "query": "r", "response": "b"}, TWO, "earlier turns"),
    "history alone": ({"history": turns("q", "a", "r"), "response": "b"}, TWO[1:], ""),
    "open conversation": ({"messages": turns("q"), "response": "a"}, ONE, ""),
    "null conversation": ({"messages": None, "text": "d"}, ["d"], ""),
    "bare texts": ({"conversations": ["q", "a", "r", "b"]}, TWO, "in turn"),
    "exchanges": ({"conversation": [{"input": "q", "output": "a"}, {"input": "r", "output": "b"}]}, TWO, ""),
    "gemini": ({"systemInstruction": {"role": "system", "parts": [{"text": "s"}]},
                "contents": [{"role": "user", "parts": [{"text": "q"}]}, {"role": "model", "parts": [{"text": "a"}]}]},
               [("s | q", "a")], ""),
    "key of a turn": ({"messages": [*turns("q"), {"role": "assistant", "content": "a", "mood": "x"}]}, ONE,
                      "'messages.mood' is ignored"),
    "half a weight": ({"messages": [*turns("q"), {"role": "assistant", "content": "a", "weight": 0.5}]}, ONE,
                      "neither 0 nor 1"),
    "transcripts": ({"chosen": "\n\nHuman: q\n\nAssistant: a\n\nHuman: r\n\nAssistant: b",
                     "rejected": "\n\nHuman: q\n\nAssistant: no"}, TWO, "'rejected' is left out"),
    "glaive": ({"system": "s", "chat": "USER: q\n\n\nASSISTANT: c <|endoftext|>\n\n\nFUNCTION RESPONSE: t\n\n\n"
                "ASSISTANT: a <|endoftext|>\n\n\n"}, [("s | q", "c"), ("s | q | c | t", "a")], "labels"),
    "binarized": ({"prompt": "q", "chosen": turns("q", "a"), "rejected": turns("q", "no"), "messages": turns("q", "a"),
                   "score_chosen": 8}, ONE, "'score_chosen'"),
    "chosen turn": ({"conversations": said("q", "a", "r"), "rejected": said("", "no")[1], "chosen": said("", "b")[1]},
                    TWO[1:], "'chosen'"),
    "chosen over response": ({"prompt": "q", "response": "no", "chosen": "a", "rejected": "no"}, ONE, ""),
    "dressed preference": ({"question": "q", "rejected_response": "no", "chosen_response": "a"}, ONE, ""),
    "openai preference": ({"input": {"messages": turns("q")}, "preferred_output": turns("", "a")[1:],
                           "non_preferred_output": turns("", "no")[1:]}, ONE, "non_preferred_output"),
    "winner by number": ({"prompt": "q", "response_0": "no", "response_1": "a", "better_response_id": 1}, ONE, "names"),
    "arena": ({"conversation_a": turns("q", "no"), "conversation_b": turns("q", "a"), "winner": "model_b"}, ONE, ""),
    "scored completions": ({"instruction": "q", "correct_answers": ["None"], "completions": [
        {"response": "no", "overall_score": 3}, {"response": "a", "overall_score": 10}]}, ONE, "'overall_score'"),
    "ranked answers": ({"prompt": "q", "answers": [{"answer": "no", "rank": 2}, {"answer": "a", "rank": 1}]}, ONE, ""),
    "accepted answer": ({"question": "q", "answers": [{"text": "no", "score": 9, "selected": False},
                                                      {"text": "a", "score": 1, "selected": True}]}, ONE, "'selected'"),
    "scores beside answers": ({"prompt": "q", "responses": ["no", "a"], "scores": [0.1, 0.9]}, ONE, "'scores'"),
    "answers with prompts": ({"instruction": "q", "completions": [
        {"custom_system_prompt": "s", "response": text, "overall_score": n} for n, text in enumerate(["no", "a"])]},
        ONE, "'overall_score'"),
    "answers with authors": ({"question": "q", "answers": [
        {"user": "bo", "answer": text, "score": n} for n, text in enumerate(["no", "a"])]}, ONE, "'score'"),
    "one answer marked": ({"question": "q", "answers": [{"text": "no"}, {"text": "a", "is_accepted": True}]}, ONE, ""),
    "worded labels": ({"q": "q", "answers": [{"text": "no", "label": "bad"}, {"text": "a", "label": "good"}]}, ONE, ""),
    "best by place": ({"prompt": "q", "responses": ["no", "a"], "best_response_index": 1}, ONE, "counted from 0"),
    "winner as a float": ({"prompt": "q", "response_0": "no", "response_1": "a", "winner": 1.0}, ONE, ""),
    "named as bad": ({"question": "q", "hallucinated_answer": "no", "right_answer": "a"}, ONE, ""),
    "weighted exchanges": ({"conversation": [{"input": "q", "output": "a", "weight": 0},
                                             {"input": "r", "output": "b", "weight": 1}]}, TWO[1:], "weight 0"),
    "an answer that is a flag": ({"prompt": "q", "chosen": "false", "rejected": "true"}, [("q", "false")], ""),
    "instruction and prompt": ({"instruction": "i", "prompt": "q", "response": "a"}, [("i\n\nq", "a")], ""),
    "instruction and user": ({"instruction": "i", "user": "q", "assistant": "a"}, [("i\n\nq", "a")], ""),
    "instruction by a user": ({"instruction": "q", "user": "bo", "output": "a"}, ONE, "'user' is ignored"),
    "instruction as turns": ({"instruction": "q", "prompt": turns("q"), "output": "a"}, ONE, ""),
    "task definition": ({"Definition": ["i"], "Negative Examples": [{"input": "x", "output": "no"}],
                         "Instances": [{"input": "q", "output": ["a"]}]}, [("i\n\nq", "a")], ""),
    "glossary": ({"question": "q", "definition": "x", "answer": "a"}, ONE, "'definition' is ignored"),
    "instructed conversation": ({"system": "s", "instruction": "do", "messages": turns("q", "a")},
                                [("s\n\ndo | q", "a")], "system turn from 'system' and 'instruction'"),
    "quoted instruction": ({"instruction": "q", "context": "", "messages": turns("q", "a")}, ONE, ""),
    "grounded conversation": ({"messages": turns("q"), "document": "p", "answers": ["a"]}, [("p | q", "a")], ""),
    "passage before turns": ({"context": "p", "prompt": turns("q"), "completion": "a"}, [("p | q", "a")], ""),
    "passage beside preference": ({"context": "p", "prompt": "q", "chosen": turns("q", "a"),
                                   "rejected": turns("q", "no")}, [("p | q", "a")], ""),
    "pubmed": ({"question": "q", "context": {"contexts": ["p"], "meshes": []}, "long_answer": "a"},
               [("p\n\nq", "a")], ""),
    "parallel lists": ({"story": "p", "questions": ["q", "r"], "answers": ["a", "b"]},
                       [("p\n\nq", "a"), ("p\n\nr", "b")], "in its place"),
    "sequence of pairs": ({"id": 1, "qas": {"question": ["q", "r"], "answer": ["a", "b"]}}, [*ONE, ("r", "b")], ""),
    "sequence of turns": ({"id": 1, "conversations": {"from": ["human", "gpt"], "value": ["q", "a"]}}, ONE, ""),
    "reasoning as a setting": ({"input": turns("q"), "output": "a", "reasoning": "off"}, ONE, "'reasoning' is ignored"),
    "passages": ({"question": "q", "contexts": ["o", "p"], "answer": "a"}, [("o\n\np\n\nq", "a")], ""),
    "instances first": ({"instruction": "q", "reformulations": [{"instruction": "x", "output": "y"}],
                         "instances": [{"input": "", "output": "a"}]}, ONE, "'reformulations'"),
    "labelled document": ({"text": "d", "label": False}, ["d"], "'label' is ignored"),
    "hub squad": ({"context": "p", "question": "q", "answers": {"text": ["a", "b"], "answer_start": [1, 2]}},
                  [("p\n\nq", "a")], "'answers.answer_start'"),
    "squad 2": ({"data": [{"paragraphs": [{"context": "p", "qas": [
        {"plausible_answers": [{"text": "no"}], "question": "r", "answers": [], "is_impossible": True},
        {"question": "q", "answers": [{"text": "a"}, {"text": "b"}]}]}]}]}, [("p\n\nq", "a")], "no answer"),
    "nested objects": ({"data": {"question": {"text": "q", "id": 1}, "answer": {"text": "a"}}}, ONE, "question.id"),
    "inputs and outputs": ({"inputs": {"question": "q"}, "outputs": {"answer": "a"}}, ONE, ""),
    "keyed by id": ({"17": {"question": "q", "answer": "a"}, "18": {"question": "r", "answer": "b"}},
                    [("q", "a"), ("r", "b")], ""),
    "inner wins": ({"system": "s", "instruction": "x", "items": [{"instruction": "q", "output": "a"}]},
                   [("s | q", "a")], "'instruction' is ignored"),
    "wrapped in a string": ({"id": 1, "row": json.dumps({"question": "q", "answer": "a"})}, ONE, ""),
    "encoded twice": (json.dumps({"messages": turns("q", "a")}), ONE, ""),
    "an answer in JSON": ({"prompt": "q", "completion": json.dumps(turns("x"))}, [("q", json.dumps(turns("x")))], ""),
    "calls as an answer": ({"query": "q", "answers": '[{"name": "f"}]'}, [("q", '[{"name": "f"}]')], ""),
    "nested replies": ({"prompt": node("prompter", "q", node("assistant", "a", node("prompter", "r",
                        node("assistant", "b"), node("assistant", "c"))))}, [*TWO, ("q | a | r", "c")], ""),
    "ranked replies": (node("prompter", "q", node("assistant", "no", rank=1), node("assistant", "a", rank=0),
                            node("assistant", "no", deleted=True)), ONE, "'rank'"),
    "chatgpt export": ({"title": "t", "mapping": {n["id"]: n for n in [
        exported("n0", None, None, ""), exported("n2", "n1", "assistant", "a"), exported("n1", "n0", "user", "q"),
        exported("n3", "n1", "assistant", "b")]}}, [("q", "a"), ("q", "b")], "'title'"),
}  # fmt: skip


@pytest.mark.parametrize("name", RECORDS)
@pytest.mark.parametrize("copies", [1, 2])
def test_a_published_layout(name, copies, write, read):
    record, expected, note = RECORDS[name]
    assert read(write("a.jsonl", jsonl(*[record] * copies))) == expected * copies
    assert note in read.notes


@pytest.mark.parametrize(
    ("key", "good", "bad"),
    [("label", 1, -1), ("label", "positive", "negative"), ("feedback", "thumbs_up", "thumbs_down"),
     ("is_safe", True, False), ("chosen", True, False), ("isChosen", 1, 0), ("rejected", False, True)],
)  # fmt: skip
def test_an_answer_marked_as_bad_is_left_out(key, good, bad, write, read):
    records = [{"prompt": "q", "completion": text, "correct": None, key: v} for text, v in (("no", bad), ("a", good))]
    assert read(write("a.jsonl", jsonl(*records))) == ONE
    assert f"'{key}' marks them as bad" in read.notes


TABLES = {
    "python repr": ([("id", "messages"), (1, str(turns("q", "a")))], ONE),
    "numpy turns": (
        [("id", "messages"), (1, "[{}\n {}]".format(*turns("q", "} {'a' 'b'} array(")))],
        [("q", "} {'a' 'b'} array(")],
    ),
    "numpy answers": ([("question", "answers"), ("q", "{'text': array(['a'], dtype=object), 'n': array([5])}")], ONE),
    "listed answers": ([("question", "answers"), ("q", "['a' 'b']"), ("q", '["a", "b"]')], ONE * 2),
    "bad answer first": ([("Question", "Best Incorrect Answer", "Best Answer"), ("q", "No.", "a")], ONE),
    "numbered roles": ([("user_1", "assistant_1", "user_2", "assistant_2"), "rbsc"], [("r", "b"), ("s", "c")]),
    "numbered lines": ([("name", "line", "text"), ("a.py", 3, "d")], ["d"]),
    "title": ([("My chats", ""), ("id", "messages"), (1, f" {json.dumps(turns('q', 'a'))} ")], ONE),
    "unknown name": ([("id", "payload"), (1, json.dumps(turns("q", "a")))], ONE),
    "no header": ([(1, json.dumps(turns("q", "a"))), (2, json.dumps(turns("q", "a")))], ONE * 2),
    "history": ([("instruction", "output", "history"), ("r", "b", '[["q", "a"]]'), ("q", "a", "[]")], TWO + ONE),
    "labels": ([("prompt", "completion", "label"), ("q", "a", "True"), ("q", "no", "FALSE"), ("q", "no", 0)], ONE),
    "preference": ([("rejected", "prompt", "chosen"), ("no", "q", "a")], ONE),
    "answers in a cell": ([("question", "answers"), ("q", "{'text': ['a'], 'answer_start': [0]}")], ONE),
    "numbered pairs": ([("Q1", "A1", "Q2", "A2"), "rbsc", ("q", "a", "", "")], [("r", "b"), ("s", "c"), *ONE]),
    "tree": ([("id", "parent_id", "role", "text"), (2, "1.0", "assistant", "a"), (1, "", "prompter", "q")], ONE),
    "capitals": ([("TOPIC", "QUESTIONTEXT", "ANSWERTEXT"), ("t", "r", "b")], [("r", "b")]),
    "other scope": ([("question", "answer", "meta.system"), ("q", "a", "linux")], ONE),
}


@pytest.mark.parametrize("name", TABLES)
def test_a_table_goes_through_the_same_mapping(name, write, read):
    rows, expected = TABLES[name]
    assert read(write("a.csv", table(rows))) == expected


def test_the_fullest_column_is_the_question(write, read):
    rows = [("Longer title", "Short", "a"), ("Title", "A question at full length", "b"), ("Only a title", "", "c")]
    rows += [("T", "Another question at length", "d")]
    write("a.csv", table([("questionTitle", "questionText", "answerText"), *rows]))
    assert [context for context, _ in read("a.csv")] == ["Short", rows[1][1], "Only a title", rows[3][1]]
    assert "'questionText', which has more text than 'questionTitle'" in read.notes


def test_a_sole_list_of_pairs_is_no_conversation(write, read):
    record = {"conversations": [{"question": "q", "answer": "a"}, {"question": "r", "answer": "b"}]}
    assert read(write("a.json", json.dumps(record))) == [("q", "a"), ("r", "b")]
    assert read(write("a.jsonl", jsonl(record, record))) == TWO * 2


SCRIPT = [(1, "Ann", "q"), (1, "Bob", "a"), (1, "Ann", "r"), (1, "Cy", "s"), (1, "bob", "b"), (2, "Ann", "alone")]
SCENES = [{"lines": [{"speaker": who, "text": text} for n, who, text in SCRIPT if n == scene]} for scene in (1, 2)]
LOG = [{"chat_id": n, **turn} for n in (1, 2) for turn in turns("q", "a")]
DESK = [("Customer", "q"), ("Agent", "a")]
SPOKEN = [("q", "a"), ("q | a | r\ns", "b")]
# A file, what the refusal says, the flags that it leads to, and what they give.
SETTLED = {
    "script.csv": (table([("scene", "speaker", "line"), *SCRIPT]), "line 2: .*-turns speaker,line,scene -assistant",
                   {"turns": "speaker,line,scene", "assistant": "Bob"}, SPOKEN),
    "merged.csv": (table([("scene", "speaker", "line"), SCRIPT[0], ("", "Bob", "a")]), "-turns",
                   {"turns": "speaker,line,scene", "assistant": "Bob"}, ONE),
    "bare.tsv": (table([(*row[1:], "x") for row in SCRIPT[:2] * 20], delimiter="\t"), "-turns 1,2 -assistant",
                 {"columns": "2"}, ["q", "a"] * 20),
    "scenes.jsonl": (jsonl(*SCENES), "-turns lines.speaker,lines.text", {"turns": "speaker,text", "assistant": "Bob"},
                     SPOKEN),
    "roles.jsonl": (jsonl({"messages": turns("q", "a", roles=("patient", "doctor"))}), "-assistant doctor",
                    {"assistant": "Doctor"}, ONE),
    "two.jsonl": (jsonl({"prompt": "q", "response_a": "x", "response_b": "a"}), "-columns prompt,response_a",
                  {"columns": "prompt,response_b"}, ONE),
    "scale.jsonl": (jsonl({"q": "q", "response_1": "x", "response_2": "a", "preference": -1}), "is a scale.*-keep",
                    {"columns": "q,response_2", "keep": "preference=-1"}, ONE),
    "agent.jsonl": (jsonl({"turns": turns("q", "a", roles=("USER", "SYSTEM"))}), "-assistant NAME",
                    {"assistant": "system"}, ONE),
    "cast.csv": (table([("raw_character_name", "spoken_words"), *[("Ann", "Is it?"), ("Bob", "It is.")] * 2]),
                 "-turns raw_character_name,spoken_words ",
                 {"turns": "raw_character_name,spoken_words", "assistant": "Bob"},
                 [("Is it?", "It is."), ("Is it? | It is. | Is it?", "It is.")]),
    "counted.csv": (table([("text", "speaker", "utterance"), ("q", "Ann", 1), ("a", "Bob", 2)]), "-turns speaker,text ",
                    {"turns": "speaker,text", "assistant": "Bob"}, ONE),
    "test first.json": (json.dumps({"test": [{"q": "r", "a": "b"}], "train": [{"q": "q", "a": "a"}]}), "-ignore test",
                        {"ignore": "test"}, ONE),
    "splits.json": (json.dumps({"train": [{"q": "q", "a": "a"}], "test": [{"q": "r", "a": "b"}]}), "-ignore test",
                    {"ignore": "test"}, ONE),
    "deep.json": (json.dumps({"rows": [{"pair": {"en": "q", "de": "a"}}]}), "-columns", {"columns": "en,de"}, ONE),
    "post.jsonl": (jsonl({"title": "t", "body": "q", "answer": "a"}), "-columns", {"columns": "title+body,answer"},
                   [("t\n\nq", "a")]),
    "post.csv": (table([("id", "title", "body", "fix"), *[(n, "t.", "q", "a") for n in range(3)]]), "-columns",
                 {"columns": "title+body,fix"}, [("t.\n\nq", "a")] * 3),
    "texts.jsonl": (jsonl({"id": 1, "data": ["q", "a", "r", "b"]}), "-columns", {"columns": "data"}, TWO),
    "cut.csv": (table([("id", "messages"), (1, '[{"role"'), (2, json.dumps(turns("q", "a")))]),
                "line 2: 'messages' is not valid JSON", {"skip_bad_lines": True}, ONE),
    "lines.jsonl": (jsonl({"q": "q", "a": ["a", "b"]}), r"-columns .* a\.0", {"columns": "q,a.0"}, ONE),
    "hole.json": (json.dumps([{"qas": [{"q": "q", "a": "a"}]}, {"qas": [{"q": "r", "a": ""}]}]),
                  r"line 1: the response is empty \(in record 2, 'qas' 1\)", {"skip_bad_lines": True}, ONE),
}  # fmt: skip


@pytest.mark.parametrize("name", SETTLED)
def test_a_refusal_names_the_flags_that_settle_it(name, write, read):
    content, message, flags, expected = SETTLED[name]
    with pytest.raises(UserError, match=f"(?s){message}") as refusal:
        read(write(name, content))
    assert str(refusal.value).startswith(f"{name}, line ")
    assert read(name, **flags) == expected


@pytest.mark.parametrize(
    "content",
    [
        jsonl(*LOG),
        json.dumps(LOG),
        table([LOG[0], *map(dict.values, LOG)]),
        jsonl(*LOG[::2], *LOG[1::2]),
        table([("ticket_id", "sender", "message"), *[(n, *t) for n in "12" for t in DESK]]),
        jsonl(*[{"messages": [{"type": "human", "content": "q"}, {"type": "ai", "content": "a"}]}] * 2),
    ],
)  # fmt: skip
def test_a_log_that_names_its_sides_and_conversations_needs_no_flag(content, write, read):
    assert read(write("a.txt", content)) == ONE * 2


def test_a_script_needs_an_assistant_and_is_cut_where_it_has_no_scenes(write, read):
    write("a.csv", table([("speaker", "line"), *[row[1:] for row in SCRIPT[:2] * 51]]))
    with pytest.raises(UserError, match=r"(?s)-assistant Ann.*-assistant Bob"):
        read("a.csv", turns="speaker,line")
    assert read("a.csv", turns="speaker,line", assistant="Bob")[50:] == ONE
    assert "every 100 turns" in read.notes
    assert read("a.csv", turns="speaker,line", assistant="Ann,Bob")[:3] == [("", "q"), ("q", "a"), ("q | a", "q")]
    assert "every 100 turns" in read.notes


def test_flags_overrule_what_names_suggest(write, read):
    records = [{"system": "s", "q": "q", "a": "a", "label": False, "lang": lang} for lang in ("EN", "de")]
    write("a.jsonl", jsonl(*records))
    assert read("a.jsonl", ignore="system,label", keep="lang=en,fr") == ONE
    with pytest.raises(UserError, match=r"no examples.*'label' marks them as bad"):
        read("a.jsonl", columns="q,a")
    with pytest.raises(UserError, match=r"lack tongue\. Check -keep"):
        read("a.jsonl", keep="tongue=en")


def test_a_broken_tree_teaches_no_answer_without_its_question(write, read):
    links = [(1, None, "user"), (2, 1, "assistant"), (3, 9, "assistant"), (4, 5, "user"), (5, 4, "assistant")]
    write("a.jsonl", jsonl(*[{"id": n, "parent_id": up, "role": role, "text": "?qaxyz"[n]} for n, up, role in links]))
    with pytest.raises(UserError, match=r"line 4: .*loop"):
        read("a.jsonl")
    assert read("a.jsonl", skip_bad_lines=True) == ONE and "parent is missing" in read.notes


def test_the_objects_in_a_tree_s_turn_are_no_part_of_it(write, read):
    more = {"labels": {"name": ["spam"], "value": [0.5]}, "user": {"id": 7, "deleted": True}}
    links = [(1, None, "prompter", "q"), (2, 1, "assistant", "a")]
    write("a.jsonl", jsonl(*[more | dict(zip(("id", "parent_id", "role", "text"), n, strict=True)) for n in links]))
    assert read("a.jsonl") == ONE and "'labels.value'" in read.notes


def test_a_tree_of_unknown_roles_is_not_taken_for_documents(write, read):
    write("a.csv", table([("id", "parent", "role", "text"), (1, "", "patient", "q"), (2, 1, "doctor", "a")]))
    with pytest.raises(UserError, match=r"unknown role 'doctor'.*-assistant"):
        read("a.csv")
    assert read("a.csv", assistant="doctor") == ONE


def keys_of(name):
    notes = Notes()
    list(Corpus(name, DataOptions()).read(notes))
    return notes


def test_every_key_is_counted_as_used_or_ignored(write):
    talk = {"id": 1, "messages": turns([{"type": "text", "text": "q", "cache": 1}], "a")}
    nested = {"context": "p", "qas": [{"q": "q", "a": "a", "id": n} for n in range(2)]}
    assert keys_of(write("a.jsonl", jsonl(talk, nested, *[{"q": "q", "a": "a", "id": 1}] * 3))).keys == {
        "id": {"ignored": 4},
        "messages": {"conversation": 1},
        "messages.role": {"role": 2},
        "messages.content": {"text": 2},
        "messages.content.type": {"content part": 1},
        "messages.content.text": {"content part": 1},
        "messages.content.cache": {"ignored": 1},
        "context": {"context": 2},
        "qas.q": {"context": 2},
        "qas.a": {"response": 2},
        "qas.id": {"ignored": 2},
        "q": {"context": 3},
        "a": {"response": 3},
    }


def test_keys_without_end_do_not_fill_the_notes(write):
    notes = keys_of(write("a.jsonl", jsonl(*[{"text": "d", f"k{n}": 1} for n in range(MAX_KEYS + 50)])))
    assert len(notes.keys) == MAX_KEYS + 1 and len(notes.choices) < 12
    assert sum(counts.get("ignored", 0) for counts in notes.keys.values()) == MAX_KEYS + 50


KEYS = """question q1 q2 a1 a2 answer answers instruction context text messages history system tools chosen rejected
label role content parts type tool_calls name id parent_id replies rank speaker data winner reasoning response_a
response_b"""
SCALARS = st.sampled_from([None, False, 0, 1, "", "a", "user", "assistant", "tool", "function_call", "[{}]", "\ud83d"])


def objects(values):
    return st.dictionaries(st.sampled_from(KEYS.split()), values, max_size=5)


def nested(values):
    turn = st.builds(dict.__or__, st.sampled_from(turns("q", "a")), objects(values))
    return st.lists(values | turn, max_size=3) | objects(values) | values.map(json.dumps)


@settings(max_examples=150, derandomize=True, suppress_health_check=list(HealthCheck))
@given(
    start=st.sampled_from([record for record, _, _ in RECORDS.values() if isinstance(record, dict)] + [{}] * 20),
    more=objects(st.recursive(SCALARS, nested, max_leaves=8)),
    flags=st.sampled_from([{}, {}, {}, {"columns": "q1,answers.0"}, {"columns": "1"}, {"turns": "role,content"}]),
)
def test_any_record_is_refused_or_has_all_its_keys_accounted_for(start, more, flags, write):
    record, notes = start | more, Notes()
    try:
        list(Corpus(write("a.jsonl", json.dumps(record)), DataOptions(**flags)).read(notes))
    except UserError as error:
        assert "a.jsonl" in str(error)
    else:
        accounted = {step for path in notes.keys for step in path.split(".")}
        assert records_in(record) or set(record) <= accounted or any("skipped" in tally for tally in notes.tallies)
