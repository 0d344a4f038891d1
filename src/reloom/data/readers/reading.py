"""Makes the examples of a table's rows."""

import itertools
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from reloom.data.examples import Conversation, Example, Message, document
from reloom.data.readers import schemas
from reloom.data.readers.files import Counter, Table, listing, quoted
from reloom.data.readers.judges import MOST_VALUES, Judge, Survey
from reloom.data.readers.quizzes import quiz_of
from reloom.data.readers.rows import Row, Rows, kind
from reloom.data.readers.schemas import Layout, is_one_of, meaning, own_name, word_of
from reloom.data.readers.transcripts import MAY_HAVE_TURNS, without_ending
from reloom.data.readers.turns import Script, Tree, Turns, assistant_readings, packed, speaker, tree_nodes
from reloom.data.readers.values import (
    BadRecordError,
    Record,
    as_text,
    decoded,
    holds_text,
    is_unicode,
    spelling,
    with_numbers,
)

NO_CONTEXT = "Pairs kept that have no context"
_EFFORTS = ("on", "off", "true", "false", "none", "low", "medium", "high")  # A setting, and no reasoning.
_BRIEFING = f"instruction|{schemas.PASSAGE}|{schemas.TEXT}"
_TURNS = ("turns", "open")
_MARKED = (*_TURNS, "labelled")
_TALK = (*_MARKED, "speech", "exchanges", "texts")
_SHOWN = ["system turn", "tools", "earlier turns", "context", "options", "reasoning", "response", "conversation"]
_SHOWN += ["document", "speaker", "text", "scene", "rejected answer", "mark", "expected answer", "reward's columns"]
_NESTED = {list, dict}
_FIRST_ROWS = 200
_MOST_REMEMBERED = 256


class _Plain(NamedTuple):
    """Where the parts lie in records whose keys gave a bare pair or a document, as nearly all in a large file do."""

    context: list[int]
    response: int
    judges: list[int]
    counters: dict[tuple[Any, ...], list[Counter]]  # By the judges' values, for those that let a record be learnt.


class Reading:
    def __init__(self, table: Table, survey: Survey, validates: bool) -> None:
        self._table, self._file, self._survey = table, table.file, survey
        self._rows, self._turns, self._judge = Rows(table), Turns(table.file), Judge(table.file, survey, validates)
        self._tree, self._script = Tree(self._file, self._turns), Script(self._file, self._turns)
        self._scene: list[str] = []
        self._plain: dict[tuple[str, ...], _Plain] = {}

    def examples(self) -> Iterator[Example]:
        yield from self._table.documents
        columns, number = self._table.keys, self._file.number
        for count, (line, record) in enumerate(self._table.records, 1):
            keys, cells = (columns, record) if columns else _flat_cells(record)
            if plain := self._plain.get(keys):  # Like a record that was read closely, unless its texts hold more.
                places, place, judges, learnt = plain
                context, text = cells[places[0]] if len(places) == 1 else _joined(cells, places), cells[place]
                counters = learnt.get(tuple([cells[judge] for judge in judges]) if judges else ())
                is_text = counters and type(context) is type(text) is str and text and not text.isspace()
                is_text = is_text and (context[:1] not in "[{< " if places else _is_prose(text))
                if is_text and ((context.isascii() and text.isascii()) or is_unicode(context + text)):
                    for counts, use in counters or ():
                        counts[use] += 1
                    if places:
                        yield Conversation((context, text), (number, line))
                    else:
                        yield from document([text])
                    continue
            for row in self._rows.of(line, record, (f"record {count}",) if count > line else ()):
                try:
                    yield from (examples := self._examples(row))
                except BadRecordError as error:
                    self._rows.bad(row, error)
                    continue
                counters = self._file.account(row.values, row.uses)
                if examples and tuple(row.values) == keys and list(row.values.values()) == cells and _is_plain(row):
                    self._remember(row, counters)
        yield from self._tree.conversations()
        yield from self._script.conversations()

    def unjudged(self, line: int, record: Record) -> list[Conversation]:
        """The conversations of one record, even if a key of it would keep them out of training."""
        found = list[Example]()
        for row in self._rows.of(line, record):
            try:
                found += self._answered(row, self._is_talk(row))
            except BadRecordError as error:
                self._rows.bad(row, error)
            self._file.choose(
                f"{self._table.form}; prompts from {listing(quoted(row.layout.context or [row.layout.response]))}"
            )
        return [example for example in found if isinstance(example, Conversation)]

    def _remember(self, row: Row, counters: list[Counter]) -> None:
        keys, layout = tuple(row.values), row.layout
        if keys not in self._plain and len(self._plain) < _MOST_REMEMBERED:
            kept = [schemas.find(name, keys) for name in self._file.options.kept]
            named = {*kept, *(key for sort, key in layout.judges if layout.context or sort == "split")}
            judges = [place for place, key in enumerate(keys) if key in named]
            self._plain[keys] = _Plain(list(map(keys.index, layout.context)), keys.index(layout.response), judges, {})
        if (plain := self._plain.get(keys)) and len(plain.counters) < _MOST_REMEMBERED:
            plain.counters[tuple(row.values[keys[judge]] for judge in plain.judges)] = counters

    def _examples(self, row: Row) -> Iterable[Example]:
        layout, values, uses = row.layout, row.values, row.uses
        if layout.name == "reply tree":
            self._file.choose(f"{self._table.form}; a reply tree, in which each answer follows its '{layout.needs[1]}'")
            if self._judge.is_kept(row):
                # The `value` of its `labels` or the `id` of its `user` is not the turn's own.
                named = [*layout.context, layout.response, *layout.needs]
                owners = {key.rpartition(".")[0] for key in named[1:]}
                own = [*named, *(key for key in values if key.rpartition(".")[0] in owners)]
                self._tree.add(row.line, {key: values.pop(key) for key in dict.fromkeys(own)}, "")
            return ()
        if layout.questions:
            row = row._replace(layout=(layout := self._with_question(row)))
        is_talk = self._is_talk(row)
        uses |= dict.fromkeys(layout.context, "speaker" if layout.name == "script" else "context")
        uses[layout.response] = "response" if layout.context else "conversation" if is_talk else "document"
        examples: Iterable[Example] = ()
        if not self._judge.is_kept(row):
            return ()
        if layout.name == "script":
            examples = self._spoken(row)
        elif not (layout.context or is_talk):
            self._judge.once(("classes", *values), lambda: self._judge.require_corpus(row))
            if (text := as_text(values[layout.response], layout.response)).strip():
                examples = document([text])
            else:
                self._file.tally(row.line, "Empty texts skipped")
        elif self._judge.is_good(row):
            examples = list(self._answered(row, is_talk))
        else:
            return ()
        self._judge.once(("said", *uses.items()), lambda: self._describe(row))
        return examples

    def _describe(self, row: Row) -> None:
        sources = {use: listing(quoted(key for key in row.uses if row.uses[key] == use)) for use in _SHOWN}
        said = [f"{use} from {keys.replace(', ', ' and ')}" for use, keys in sources.items() if keys]
        self._file.choose(f"{self._table.form}; {', '.join(said)}")

    def _is_talk(self, row: Row) -> bool:
        """Whether the response's key holds turns. An answer to a plain question stays as it is written."""
        layout, key = row.layout, row.layout.response
        if layout.name in ("script", "quiz", "intents"):
            return False
        if not layout.context:
            is_literal = layout.name == "columns" and is_one_of(key, schemas.TEXT) and isinstance(row.values[key], str)
            return kind(row.values[key]) in (_MARKED if layout.name == "documents" else _TALK) and not is_literal
        is_preference = layout.name == "preference"
        if not (is_preference or any(kind(row.values[name]) in _TURNS for name in layout.context)):
            return not isinstance(row.values[key], str) and kind(row.values[key]) in _TURNS
        if is_talk := kind(value := decoded(row.values[key])) in (_MARKED if is_preference else _TURNS):
            row.values[key] = value
        return is_talk

    def _with_question(self, row: Row) -> Layout:
        """The key with the most text is the question. A row in which that is empty takes the next."""

        def rank() -> list[str]:
            rows = list(itertools.islice(self._survey.rows(), _FIRST_ROWS))
            keys = sorted(layout.questions, key=lambda key: -sum(len(spelling(r.values.get(key))) for r in rows))
            others = listing(quoted(keys[1:]))
            self._file.choose(f"the question is '{keys[0]}', which has more text than {others} (-columns chooses)")
            return keys

        layout = row.layout
        ranked = self._judge.once(("question", layout.questions), rank)
        question = next((key for key in ranked if spelling(row.values[key])), ranked[0])
        return layout._replace(context=tuple(question if key in ranked else key for key in layout.context))

    def _spoken(self, row: Row) -> list[Conversation]:
        layout, [who] = row.layout, row.layout.context
        self._judge.once(("speakers", who), lambda: self._require_assistant(row))
        row.uses.update(dict.fromkeys(layout.needs, "scene") | {layout.response: "text"})
        name, text = speaker(row.values[who]), as_text(row.values[layout.response], layout.response)
        if not text.strip():
            self._file.tally(row.line, "Empty texts skipped")
            return []
        scene = [as_text(row.values[key], key) for key in layout.needs]
        if len(scene) == len(self._scene):  # A sheet may name a scene in its first row only.
            scene = [now if now.strip() else before for now, before in zip(scene, self._scene, strict=True)]
        self._scene = scene
        within = (row.line, *row.trail[:-1]) if row.base else ()
        may_return = any(own_name(key).endswith("id") for key in layout.needs)
        is_good = self._turns.known_role(name) != "assistant" or self._judge.is_good(row)
        return self._script.add(row.line, name, text, is_good, (*scene, *within), may_return)

    def _require_assistant(self, row: Row) -> None:
        file, layout, [who] = self._file, row.layout, row.layout.context
        speakers = self._survey.values(who)
        has_assistant = any(self._turns.known_role(name) == "assistant" for name in speakers)
        is_meant = self._rows.wanted or file.options.assistant or layout.needs or row.base
        if is_meant and (has_assistant or (file.options.assistant and len(speakers) > MOST_VALUES)):
            return
        turns = "" if self._rows.wanted else file.flag("turns", *layout.context, layout.response, *layout.needs)
        names = [name for name, _ in speakers.most_common()]
        readings = {"learn the conversation": turns} if has_assistant else assistant_readings(file, names, turns)
        if not file.options.turns:
            readings["learn each text as a document"] = file.flag("columns", layout.response)
        if file.options.guess and not file.options.turns:
            readings["learn each text as the answer to its speaker"] = file.flag("columns", who, layout.response)
        problem = "no key says where a conversation ends" if has_assistant else "no speaker is the assistant"
        raise file.refusal(row.line, f"this is a script, with one turn in each record, and {problem}", readings)

    def _answered(self, row: Row, is_talk: bool) -> Iterator[Example]:
        line, values, uses, layout = row.line, row.values, row.uses, row.layout
        key, answer = layout.response, values[layout.response]
        if layout.name == "preference" and layout.needs and not self._file.options.feedback:
            uses[layout.needs[0]] = "left out"
            hint = self._file.hint("dpo")
            self._file.choose(f"preference data: '{key}' is learnt, and '{layout.needs[0]}' is left out ({hint})")
        system, tools, history, reasoning = self._beside(row) if layout.beside else ([], {}, [], "")
        nodes = tree_nodes(answer) if is_talk else []
        later = self._turns.of(line, answer, key) if is_talk and not nodes else []
        asked, texts = self._asked(row, later, system)
        question = "\n\n".join(filter(str.strip, texts)) if texts[1:] else "".join(texts)
        if not is_talk:
            if layout.name == "quiz":
                question, answer = self._quiz(row, question)
            text = as_text(answer, key)
            if any(kind(values[name]) == "open" and isinstance(values[name], str) for name in layout.context):
                text = without_ending(text)
            if not text.strip():
                raise BadRecordError("the response is empty")
            self._judge.once(("grounds", layout), lambda: self._require_no_grounds(row))
            if not (system or tools or history or reasoning or asked):
                if not question:
                    self._file.tally(line, NO_CONTEXT)
                yield Conversation((question, text), (self._file.number, line))
                return
            later = [Message("assistant", text, True)]
        if question or (texts and not asked):
            asked.append(Message("user", question))
        if nodes:
            tree = Tree(self._file, self._turns)
            for node in nodes:
                tree.add(line, node, key)
            for found in tree.conversations():
                yield Conversation.of(_opened(system, tools, [*history, *asked, *found.messages]), found.place)
            return
        if not any(turn.role == "assistant" and (turn.content.strip() or turn.has_tools) for turn in later):
            raise self._turns.no_answer(line)
        if reasoning:
            later[-1] = later[-1]._replace(extra=packed({"reasoning_content": reasoning} | later[-1].fields))
        yield from self._turns.conversation(line, _opened(system, tools, [*history, *asked, *later]))

    def _asked(self, row: Row, later: list[Message], system: list[str]) -> tuple[list[Message], list[str]]:
        """The context's turns, of which none is scored, and its texts. Adds to `system` what only briefs the turns."""
        values, uses, layout = row.values, row.uses, row.layout
        turns, texts = list[Message](), dict[str, str]()
        for key in layout.context:
            value = values[key]
            if kind(value) == "open" or (not isinstance(value, str) and kind(value) == "turns"):
                turns += [turn._replace(scored=False) for turn in self._turns.of(row.line, value, key)]
            else:
                parts = value if isinstance(value, list) and not is_one_of(key, schemas.QUESTION) else [value]
                texts[key] = "\n\n".join(as_text(part, key) for part in parts)
        is_whole = next((turn.role for turn in later if turn.role != "system"), None) == "user"
        is_repeated = turns and (layout.name == "preference" or holds_text(values[layout.response], turns[-1].content))
        if is_whole and is_repeated:
            turns = []
            uses.update(dict.fromkeys(layout.context, "repeated"))
        spoken = [turn.content for turn in (*turns, *later)] if turns or is_whole or not layout.context else []
        briefings = [key for use, key in layout.beside if use == "briefing" and type(values[key]) is str]
        texts |= {key: values[key] for key in briefings if spoken}
        for key, text in list(texts.items()):
            if (spoken and holds_text(spoken, text)) or _repeats(key, texts):
                uses[key] = "repeated"
            elif spoken and is_one_of(key, _BRIEFING):
                uses[key] = "system turn"
                system.append(as_text(text, key))
            elif is_whole and layout.name == "preference":
                del uses[key]
            else:
                continue
            del texts[key]
        return turns, list(texts.values())

    def _beside(self, row: Row) -> tuple[list[str], Record, list[Message], str]:
        """The parts of the system turn, the tools, the earlier turns, and the answer's reasoning."""
        system, tools, history, reasoning = list[str](), Record(), list[Message](), ""
        for use, key in row.layout.beside:
            value = row.values[key]
            if key in row.uses or use in ("winner", "grounds", "briefing"):
                continue
            if use == "system turn" and not isinstance(value, bool):
                system += filter(str.strip, [self._turns.text(value, key, {}, [])])
            elif use == "earlier turns" and isinstance(value, list) and kind(value) in _TALK:
                history = self._turns.of(row.line, value, key)
            elif use == "reasoning" and type(value) is str and value.casefold() not in _EFFORTS:
                reasoning = as_text(value, key) if value.strip() else ""
            elif use == "tools" and isinstance(value, list) and value and all(isinstance(v, dict) for v in value):
                tools = {"tools": with_numbers(value)}
            elif value:
                continue
            row.uses[key] = use
        return system, tools, history, reasoning

    def _require_no_grounds(self, row: Row) -> None:
        """A text that holds the question is the example written out. Any other may be what the answer rests on."""
        file, layout, key = self._file, row.layout, dict(row.layout.beside).get("grounds")
        if key is None or key in row.uses or not isinstance(text := row.values[key], str):
            return
        is_quoted = any(asked in text.casefold() for k in layout.context if (asked := spelling(row.values[k])))
        if (text.count(" ") > 2 or len(text) > 80) and not is_quoted and text != row.values[layout.response]:
            columns = file.flag("columns", "+".join([key, *layout.context]), layout.response)
            readings = {"put it before the question": columns, "leave it out": file.flag("ignore", key)}
            file.ambiguous(row.line, f"the answers may depend on '{key}'", readings)

    def _quiz(self, row: Row, question: str) -> tuple[str, Any]:
        """The question with its options, and the right letter. An answer that explains stays as it is written."""
        quiz, key = quiz_of(row.values, row.layout), row.layout.response
        row.uses.update(dict.fromkeys(row.layout.needs, "options"))
        picks, first = quiz.picks, self._file.options.count_from
        if first is not None and picks.keys() & {"0", "1"}:
            picks = {way: places for way, places in picks.items() if way == str(first)}
        if len(set(picks.values())) > 1:
            way = self._judge.once(("quiz", key), lambda: self._numbering(row))
            picks = {way: picks[way]} if way in picks else {}
        if picks:
            return quiz.asked(question), ", ".join(quiz.letters(next(iter(picks.values()))))
        remedy = f"Fix it, leave the options out with {self._file.flag('columns', '+'.join(row.layout.context), key)}"
        answer = as_text(row.values[key], key)
        if len(answer.split()) in (1, 2) and not self._file.options.guess:
            raise BadRecordError(f"'{key}' is {answer[:40]}, which names none of the options", remedy)
        return quiz.asked(question), answer

    def _numbering(self, row: Row) -> str:
        """The way to read the answers that fits the most rows."""
        key = row.layout.response
        counts = self._survey.values(key)
        ways = [way for way in ("label", "letter", "text", "0", "1") if counts[way] == max(counts.values())]
        if ways == ["0", "1"] and not own_name(key).endswith(("index", "idx")):
            readings = {f"take {first} for the first option": f"-count_from {first}" for first in ways}
            self._file.ambiguous(row.line, f"'{key}' may count the options from 0 or from 1", readings)
        return ways[0]


def _opened(system: list[str], tools: Record, turns: list[Message]) -> list[Message]:
    """A conversation has one system turn to open it, which also carries the tools, unless it lists them itself."""
    if not (system or tools):
        return turns
    text = "\n\n".join(system)
    if turns[0].role == "system":
        own, *turns = turns
        text = own.content if text in own.content else "\n\n".join(filter(str.strip, [text, own.content]))
    names = re.findall(r'"name": "([^"]+)"', json.dumps(tools, ensure_ascii=False))
    if names and all(re.search(rf"""name['"]: ?['"]{re.escape(name)}['"]""", text) for name in names):
        tools = {}
    return [Message("system", text, extra=packed(tools)), *turns]


def _repeats(key: str, texts: dict[str, str]) -> bool:
    """An instruction may quote the question beside it, and a prompt may be the instruction written out."""
    first = next(iter(texts))
    if word_of(first) != "instruction" or not is_one_of(key, schemas.QUESTION):
        return False
    if word_of(key) == "prompt" and texts[first].strip() and holds_text(texts[key], texts[first]):
        return True
    return any(holds_text(text, texts[key]) for other, text in texts.items() if other != key)


def _is_plain(row: Row) -> bool:
    """Whether any other row with these keys, if its values are text, can be read without a closer look."""
    layout, uses = row.layout, set(row.uses.values()) - {"label", "split", "-keep"}
    if layout.beside or layout.questions or layout.responses or layout.needs or layout.name == "intents":
        return False
    empty = [key for key, value in row.values.items() if key not in row.uses and kind(value) == "empty"]
    if not all(key.startswith("column ") for key in empty):  # Filled, it might make another layout.
        return False
    words = set(map(word_of, layout.context))
    is_quotable = "instruction" in words and not words.isdisjoint(schemas.QUESTION.split("|"))
    return uses <= {"context", "response", "document"} and not (meaning(layout.response).plural or is_quotable)


def _is_prose(text: str) -> bool:
    return text[0] not in "{" and not MAY_HAVE_TURNS.match(text)


def _flat_cells(record: Any) -> tuple[tuple[str, ...], list[Any]]:
    """Its keys and its values, or none if it is more than a row of scalars."""
    is_flat = type(record) is dict and _NESTED.isdisjoint(map(type, record.values()))
    return (tuple(record), list(record.values())) if is_flat else ((), [])


def _joined(cells: list[Any], places: list[int]) -> Any:
    """The context, or None if it may be more than plain text."""
    texts = [cells[place] for place in places]
    is_text = all(type(text) is str and not text.startswith(("[", "{", "<", " ")) for text in texts)
    return "\n\n".join(filter(str.strip, texts)) if is_text else None
