"""From records to flat rows, each with its layout. A list of records gives a row for each, with the keys around it."""

import functools
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from reloom.data.folders import kind_of
from reloom.data.readers import schemas
from reloom.data.readers.files import Table, listing, quoted
from reloom.data.readers.quizzes import as_options
from reloom.data.readers.schemas import PHRASE, Layout, find, fold, is_named, is_one_of, is_paired, match, meaning
from reloom.data.readers.transcripts import turns_kind
from reloom.data.readers.turns import ROLES, exchange, is_turn, role_of, tree_nodes
from reloom.data.readers.values import (
    BadRecordError,
    Record,
    WholeFile,
    are_texts,
    as_number,
    decoded,
    records_in,
    spelling,
    transposed,
    truth,
)

_NAME_THEM = "Name them with -columns CONTEXT,RESPONSE or -columns TEXT"
_ASKING = f"instruction|input|{schemas.QUESTION}"
_JOINED = f"{schemas.PASSAGE}|{schemas.TASK}|{schemas.OPTIONS}|article|paragraph"  # Their lists are parts of one text.
_PROSE = f"{_ASKING}|{schemas.PASSAGE}|{schemas.ORIGIN}|{schemas.TEXT}|{schemas.LINE}|chosen|rejected"
_PROSE += f"|{schemas.BESIDE['system turn']}|{schemas.BESIDE['reasoning']}"
_SELECTED = ("chosen", "selected", "accepted", "isaccepted")
_CORRECT = ("correct", "iscorrect", "label")
_RANKS = ("rank", "ranking")
_MERITS = (*_SELECTED, *_CORRECT, *_RANKS, "overallscore", "score", "pmscore", "rating", "reward", "vote", "upvote")
_POINTER = re.compile("(chosen|best|preferred|winner|choice)(answer|response|completion)?(index|idx)?")
_ENTITY = re.compile(r"\[([^][]*)\](?:\([^()]*\)|\{[^{}]*\})")  # As Rasa marks one in an example.


class Row(NamedTuple):
    line: int
    values: Record  # By path.
    uses: dict[str, str]  # The keys that were used on the way here.
    trail: tuple[str, ...] = ()  # Where in the record, for messages.
    base: str = ""  # The path of the list that it came from.
    layout: Layout = Layout("", (), "")


def kind(value: Any) -> str:
    """What a schema's slot may ask of a value."""
    if isinstance(value, str):
        return "role" if value in ROLES else turns_kind(value) or ("text" if value else "empty")
    if not isinstance(value, list | dict):
        return "empty" if value is None else "flag" if isinstance(value, bool) else "text"
    if not value:
        return "empty"
    if isinstance(value, dict):
        return "turns" if is_turn(value) or tree_nodes(value) else "records" if _records(value) else "object"
    if any(map(is_turn, value[:10])):
        scenes = schemas.scene_keys(value[0]) if isinstance(value[0], dict) and len(value[0]) > 2 else ()
        if len({str([turn.get(key) for key in scenes]) for turn in value if scenes and isinstance(turn, dict)}) > 1:
            return "records"  # A log of several conversations.
        return "open" if role_of(value[-1]) == "user" else "turns"
    if isinstance(first := value[0], dict):
        return "speech" if is_turn(first, of_any_role=True) else "exchanges" if exchange(first) else "records"
    if isinstance(first, list):
        return "exchanges" if all(are_texts(item) and len(item) == 2 for item in value[:100]) else "lists"
    return "texts"


def is_conversation(value: Any) -> bool:
    return kind(value) in ("turns", "open") and not (isinstance(value, dict) and not tree_nodes(value))


def holds_examples(cell: str) -> bool:
    if is_conversation(value := decoded(cell)):
        return True
    return any(exchange(record) or any(map(is_conversation, record.values())) for record in _samples(value))


class Rows:
    def __init__(self, table: Table) -> None:
        self._file, options = table.file, table.file.options
        self._is_script = bool(table.turns or options.turns)
        self.wanted = tuple(table.columns or table.turns or options.wanted)
        self._keys, self._ignored = table.keys, options.listed("ignore")
        self._layout = functools.lru_cache(256)(self._match)

    def of(self, line: int, value: Any, trail: tuple[str, ...] = ()) -> Iterator[Row]:
        row = Row(line, {}, {}, trail)
        value = dict(zip(self._keys, value, strict=True)) if self._keys else value
        return self._guarded(row, self._value(row, value))

    def bad(self, row: Row, error: BadRecordError) -> None:
        place = f" (in {', '.join(row.trail[-4:])})" if row.trail else ""
        self._file.bad(row.line, error.args[0] + place, *error.args[1:])

    def _is_ignored(self, key: str) -> bool:
        return bool(self._ignored) and any(is_named(key, name) for name in self._ignored)

    def _guarded(self, row: Row, rows: Iterator[Row]) -> Iterator[Row]:
        try:
            yield from rows
        except BadRecordError as error:
            self.bad(row, error)

    def _value(self, row: Row, value: Any) -> Iterator[Row]:
        if type(value) is str and (self.wanted or holds_examples(value)):
            value = decoded(value)
        if isinstance(value, str) and not self.wanted:
            value = {"text": value}
        elif not isinstance(value, str) and is_conversation(value) and not self._is_script:
            yield row._replace(values={"turns": value}, layout=Layout("conversation", (), "turns"))
            return
        elif records := _records(value):
            for place, record in enumerate(records, 1):
                inner = row._replace(trail=(*row.trail, f"item {place}"))
                yield from self._guarded(inner, self._value(inner, record))
            return
        elif isinstance(value, list) and self.wanted:
            value = {str(place): item for place, item in enumerate(value, 1)}
        if not isinstance(value, dict):
            raise BadRecordError("the record is not a JSON object", "For rows that are lists give -columns 1,2")
        yield from self._rows(row._replace(values=self._flat(value)), isinstance(value, WholeFile))

    def _flat(self, record: Record, path: str = "") -> Record:
        """With the keys of its objects among its own, and the data that its strings spell in their place."""
        flat: Record = {}
        for name, value in record.items():
            key = path + name
            if type(value) is not str or value[:1] in "[{ -" or is_one_of(key, schemas.OPTIONS):
                value = value if self._is_ignored(key) else self._parsed(key, value)
            if isinstance(value, dict) and key.count(".") < 20 and not self._is_ignored(key) and _opens(key, value):
                flat |= self._flat(value, f"{key}.")
            else:
                flat[key] = value
        return flat

    def _parsed(self, key: str, value: Any) -> Any:
        is_wanted = any(is_named(key, name) for name in self.wanted)
        inner = decoded(value)
        if is_turn(inner, of_any_role=True) and (turns := transposed(inner)):
            return turns
        if type(value) is not str:
            return value
        if inner is value:
            if is_one_of(key, schemas.PATTERNS) and value.startswith("- "):
                return [_ENTITY.sub(r"\1", line.removeprefix("- ")) for line in value.split("\n") if line.strip()]
            return as_options(value) if is_one_of(key, schemas.OPTIONS) and not is_wanted else value
        # An answer or a text may well be JSON, and is then learnt as it is written.
        if is_one_of(key, schemas.RESPONSE) and meaning(key).word != "chosen":
            is_list = are_texts(inner) or any("text" in record for record in _samples(inner))
            return inner if meaning(key).plural and is_list else value
        if is_wanted and is_named(key, self.wanted[-1]) and (self.wanted[1:] or is_one_of(key, schemas.TEXT)):
            return value
        if (is_wanted and self.wanted[1:]) or (is_one_of(key, _PROSE) and not is_one_of(key, schemas.MESSAGES)):
            is_list = key.casefold().endswith("s") and (are_texts(inner) or not is_wanted)
            return inner if is_list or kind(inner) in ("turns", "open") else value
        return inner if not is_wanted or kind(inner) not in ("object", "records", "empty") else value

    def _match(self, keys: tuple[str, ...], kinds: tuple[str, ...], base: str) -> Layout | None:
        kept = {key: kind for key, kind in itertools.zip_longest(keys, kinds) if not self._is_ignored(key)}
        if self.wanted:
            return schemas.select(self.wanted, tuple(kept), "script" if self._is_script else "columns")
        return match(tuple(kept), tuple(kept.values()), base)

    def _layout_of(self, row: Row) -> Layout | None:
        return self._layout(tuple(row.values), () if self.wanted else tuple(map(kind, row.values.values())), row.base)

    def _rows(self, row: Row, is_whole: bool = False) -> Iterator[Row]:
        layout = self._layout_of(row)
        if self.wanted and (step := self._toward(row, layout)):
            yield from self._open(row, *step)
        elif not self.wanted and _is_weak(layout) and (key := self._richest(row, layout)):
            yield from self._open(row, key)
        elif layout is None:
            self._refuse(row)
        elif layout.responses and meaning(layout.response).variant:
            for chosen in self._variants(row, layout):
                yield from self._rows(chosen)
        elif layout.name in ("script", "reply tree"):
            yield row._replace(layout=layout)
        else:
            self._require_one_response(row := row._replace(layout=layout), layout)
            yield from self._answers(row) if layout.context else self._wholes(row, is_whole)

    def _wholes(self, row: Row, is_whole_file: bool) -> Iterator[Row]:
        """One key holds the conversation or the document, or else a list of them."""
        key, holds = row.layout.response, kind(row.values[row.layout.response])
        are_pairs = holds == "exchanges" and is_whole_file and key.casefold().endswith("s")
        if are_pairs and _records(row.values[key]):
            return self._open(row, key)
        if are_pairs or holds == "lists":
            return _each(row._replace(layout=row.layout._replace(name="conversation")), [key])
        are_documents = holds == "texts" and is_one_of(key, f"{schemas.TEXT}|{schemas.PATTERNS}|{_JOINED}")
        return _each(row, [key]) if are_documents and self.wanted else iter([row])

    def _open(self, row: Row, key: str, by_place: bool = False) -> Iterator[Row]:
        value = decoded(row.values[key])
        if by_place and isinstance(value, list):
            value = {str(place): item for place, item in enumerate(value)}
        records = [] if by_place else _records(value)
        for place, record in enumerate(records or [value], 1):
            inner = row._replace(trail=(*row.trail, f"'{key.rpartition('.')[2]}' {place}")) if records else row
            yield from self._guarded(inner, self._inside(inner, key, record))

    def _inside(self, row: Row, key: str, record: Any) -> Iterator[Row]:
        if not isinstance(record, dict):
            raise BadRecordError(f"'{key}' holds something that is not a JSON object")
        if key.count(".") > 100:
            raise BadRecordError("the record is nested too deeply", "Flatten it")
        yield from self._rows(self._opened(row, key, record))

    def _opened(self, row: Row, key: str, record: Record) -> Row:
        values = self._flat(record, f"{key}.") | {name: value for name, value in row.values.items() if name != key}
        return row._replace(values=values, uses=dict(row.uses), base=f"{key}.")

    def _lists(self, row: Row) -> list[str]:
        return [key for key, value in row.values.items() if _records(value) and not self._is_ignored(key)]

    def _richest(self, row: Row, layout: Layout | None) -> str | None:
        """The list to open. Beside a layout that fits already, it must hold examples of its own."""
        keys = [key for key in self._lists(row) if not layout or kind(row.values[key]) not in ("turns", "open")]
        if len(keys) == 1 and layout is None:
            return keys[0]
        offers = {key: self._offer(row, key, layout is not None) for key in keys}
        best = [key for key in keys if offers[key] == max(2 if layout else 1, *offers.values())]
        return self._only(row, [key for key in best if fold(key) == "instances"] or best)  # Others are demonstrations.

    def _offer(self, row: Row, key: str, alone: bool) -> int:
        """2 for examples with answers, and 1 for documents. A list is judged by its first few records."""
        best = 0
        for record in _samples(row.values[key]) if key.count(".") < 20 else ():
            inner = self._opened(row._replace(values={}) if alone else row, key, record)
            if (layout := self._layout_of(inner)) and layout.response.startswith(inner.base):
                best = max(best, 1 + (layout.name != "documents"))
            deeper = [name for name in self._lists(inner) if name.startswith(inner.base)] if best < 2 else []
            best = max([best, *(self._offer(inner, name, alone) for name in deeper)])
        return best

    def _toward(self, row: Row, layout: Layout | None) -> tuple[str, bool] | None:
        """The key to open on the way to a name that a flag gives, and whether the next step is a place in a list."""
        if layout and self.wanted[0].isdecimal():  # Numbers count the keys of a list's records, if there is one.
            return (layout.response, False) if kind(row.values[layout.response]) == "records" else None
        keys = [key for key in row.values if not self._is_ignored(key)]
        for name in () if layout else schemas.parted(self.wanted, keys):
            steps = name.split(".") if find(name, keys) is None else []
            for count, key in itertools.product(reversed(range(1, len(steps))), keys):
                if is_named(key, ".".join(steps[:count])) and isinstance(decoded(row.values[key]), list | dict):
                    return key, steps[count].isdecimal()
            if steps and (holder := self._only(row, [key for key in keys if _holds(row.values[key], steps[0])])):
                return holder, False
        return None

    def _only(self, row: Row, keys: Sequence[str]) -> str | None:
        if keys[1:]:
            first = sorted(keys, key=lambda key: kind_of(key) != "train")[:12]
            readings = {f"read '{key}'": self._file.flag("ignore", *(k for k in keys if k != key)) for key in first}
            raise self._file.refusal(row.line, f"several keys hold examples: {listing(quoted(keys))}", readings)
        return keys[0] if keys else None

    def _refuse(self, row: Row) -> None:
        keys = [key for key in row.values if not self._is_ignored(key)]
        if self.wanted:
            lacking = " and ".join(name for name in schemas.parted(self.wanted, keys) if find(name, keys) is None)
            remedy = "Check -turns" if self._is_script else _NAME_THEM
            raise BadRecordError(f"the keys ({listing(keys)}) lack {lacking}", remedy)
        if [] in row.values.values() and row.base:
            self._file.tally(row.line, "Records skipped whose lists are empty")
            return
        for key in (key for key in keys if is_one_of(key, schemas.MESSAGES)):
            is_json = str(row.values[key]).lstrip().startswith(("[{", "{")) and isinstance(row.values[key], str)
            raise BadRecordError(f"'{key}' is not {'valid JSON' if is_json else 'a list of turns'}")
        classes = [key for key in keys if is_one_of(key, schemas.CLASS)]
        texts = [key for key in keys if key not in classes and schemas.ABOUT.isdisjoint(schemas.words(key))]
        texts = [key for key in texts if type(text := row.values[key]) is str and text and as_number(text) is None]
        if classes and texts:
            longest = max(texts, key=lambda key: len(row.values[key]))
            context = "+".join(key for key in texts if key == longest or " " in row.values[key].strip())
            readings = {f"learn to give '{key}'": self._file.flag("columns", context, key) for key in classes[:4]}
            readings["learn the text itself"] = self._file.flag("columns", longest)
            raise self._file.refusal(row.line, "this may be a labelling task or a corpus", readings)
        raise BadRecordError(f"the keys ({listing(keys)}) name no known context and response", _NAME_THEM)

    def _require_one_response(self, row: Row, layout: Layout) -> None:
        rivals = [key for key in layout.responses if kind(row.values[key]) != "empty"]
        if any(row.values[key] != row.values[layout.response] for key in rivals):
            problem = f"any of {listing(quoted(layout.responses))} could be what is learnt"
            self._file.ambiguous(row.line, problem, self._response_readings(layout))

    def _response_readings(self, layout: Layout) -> dict[str, str]:
        def flag(key: str) -> str:
            scopes = {meaning(other).scope for other in layout.responses} - {meaning(key).scope}
            if scopes or any(use != "grounds" for use, _ in layout.beside):  # -columns would drop those.
                others = [scope[:-1] for scope in sorted(scopes)] or [k for k in layout.responses if k != key]
                return self._file.flag("ignore", *others)
            return self._file.flag("columns", *filter(None, ["+".join(layout.context), key]))

        return {f"learn '{key}'": flag(key) for key in layout.responses[:12]}

    def _variants(self, row: Row, layout: Layout) -> list[Row]:
        """`Answer1` goes with `Question1`. Between two answers to one question, a key must name the winner."""
        file, values, answers = self._file, row.values, {meaning(key).variant: key for key in layout.responses}
        if any(meaning(key).variant for key in layout.context):
            file.choose(f"each of {listing(quoted(layout.responses))} makes a pair of its own")
            shared = {key: value for key, value in values.items() if not meaning(key).variant}
            groups: dict[str, Record] = {variant: {} for variant in answers}
            for key, value in values.items():
                groups.get(meaning(key).variant, {})[key] = value
            filled = [group for group in groups.values() if any(v or spelling(v) for v in group.values())]
            return [row._replace(values=group | shared, uses=dict(row.uses)) for group in filled if len(groups) > 1]
        judge = dict(layout.beside).get("winner")
        if not judge or ((number := as_number(values[judge])) is not None and (number < 0 or number % 1)):
            problem = f"any of {listing(quoted(layout.responses))} could be the response"
            problem += f", and '{judge}' is a scale that names none (-keep chooses its values)" * bool(judge)
            raise file.refusal(row.line, problem, self._response_readings(layout._replace(beside=())))
        if not (winner := answers.get("".join(schemas.words(spelling(values[judge]))[-1:]))):
            file.tally(row.line, f"Records skipped whose '{judge}' names none of the answers")
            return []
        losers = dict.fromkeys((key for key in layout.responses if key != winner), "left out")
        if len(losers) == 1 and file.options.feedback in ("pairs", "labels"):
            names = {winner: "chosen"} | dict.fromkeys(losers, "rejected")
            file.choose(f"preference data: the answer that '{judge}' names is 'chosen', and the other 'rejected'")
            renamed = {names.get(key, key): value for key, value in values.items()}
            return [row._replace(values=renamed, uses=row.uses | {judge: "label"})]
        hint = f", and the others are left out ({file.hint('dpo')})" if len(losers) == 1 else ""
        file.choose(f"preference data: only the answer that '{judge}' names is learnt{hint}")
        file.account(losers, losers)
        kept = {key: value for key, value in values.items() if key not in losers}
        return [row._replace(values=kept, uses=row.uses | {judge: "label"})]

    def _answers(self, row: Row) -> Iterator[Row]:
        """Where the question or the answer is a list."""
        layout, values = row.layout, row.values
        key, answers, name = layout.response, values[layout.response], meaning(layout.response)
        asked = [k for k in layout.context if type(values[k]) is list and not is_one_of(k, _JOINED)]
        asked = [k for k in asked if kind(values[k]) == "texts" or (layout.name == "intents" and not values[k])]
        is_listed = isinstance(answers, list) and kind(answers) not in ("turns", "open") and layout.name != "quiz"
        if not (asked or is_listed):
            yield row
            return
        is_column = bool(asked) and (meaning(asked[0]).plural or meaning(asked[0]).scope == name.scope != "")
        is_column = is_column and is_one_of(asked[0], _ASKING) and layout.name != "intents"
        if is_column and are_texts(answers) and len(answers) == len(values[asked[0]]):
            self._file.choose(f"each text in '{asked[0]}' is answered by that in its place in '{key}'")
            for pair in zip(values[asked[0]], answers, strict=True):
                yield row._replace(values=values | dict(zip((asked[0], key), pair, strict=True)), uses=dict(row.uses))
        elif layout.name == "intents" or self.wanted or (is_column and not is_listed):
            listed = [*asked, key] if is_listed and not _records(answers) else asked
            if not all(values[other] for other in listed):
                self._file.tally(row.line, "Records skipped whose lists are empty")
            yield from _each(row, listed)
        elif not is_listed or not (name.plural or _records(answers) or not answers or ("." in key and not answers[1:])):
            yield row  # Texts under a singular name might be the lines of one.
        elif any(map(_asks, _samples(answers))):
            yield from self._open(row, key)
        else:
            yield from self._best(row, key, answers)

    def _best(self, row: Row, key: str, answers: list[Any]) -> Iterator[Row]:
        place, merit = _best_answer(answers, row.values) if answers else (None, None)
        if place is None:
            self._file.tally(row.line, f"Questions skipped that have no {'good ' * bool(merit)}answer in '{key}'")
            return
        if answers[1:]:
            which = f"the best by '{merit}'" if merit else "the first"
            which += " (a place, counted from 0)" * (as_number(row.values.get(str(merit))) is not None)
            self._file.tally(row.line, f"Questions with several answers in '{key}', of which {which} is learnt")
        answer = answers[place]
        if merit:
            row.uses[f"{key}.{merit}" if isinstance(answer, dict) and merit in answer else merit] = "label"
        if isinstance(answer, dict):
            yield from self._inside(row, key, answer)
        else:
            yield row._replace(values=row.values | {key: answer})


def _each(row: Row, keys: Sequence[str]) -> Iterator[Row]:
    """A row for each choice of an item from these lists."""
    for items in itertools.product(*(row.values[key] for key in keys)):
        yield row._replace(values=row.values | dict(zip(keys, items, strict=True)), uses=dict(row.uses))


def _is_weak(layout: Layout | None) -> bool:
    return layout is None or layout.name == "documents" or layout.is_buried


def _opens(key: str, value: Record) -> bool:
    """Whether an object's keys count as the record's. One that is itself a value stays whole."""
    if kind(value) != "object" or is_one_of(key, f"{schemas.BESIDE['system turn']}|tools"):
        return False
    if is_one_of(key, schemas.OPTIONS):
        return as_options(value) is value
    return not is_paired(key) or any(meaning(f"{key}.{name}").word for name in value)


def _records(value: Any) -> list[Any]:
    """Also those of an object that keeps them by name, as intents may be."""
    if (records := records_in(value)) or not isinstance(value, dict) or len(value) < 2:
        return records
    if not all(isinstance(item, dict) and not (meaning(key).word or kind_of(key)) for key, item in value.items()):
        return []
    first = next(iter(value.values()))
    layout = match(tuple(first), tuple("texts" if are_texts(item) else "text" for item in first.values()))
    return list(value.values()) if layout and layout.context else []


def _samples(value: Any) -> list[Record]:
    return [record for record in _records(value)[:3] or [value] if isinstance(record, dict)]


def _holds(value: Any, name: str) -> bool:
    return any(is_named(key, name) or _holds(item, name) for record in _samples(value) for key, item in record.items())


def _asks(record: Record) -> bool:
    """An answer's `user` or `source` is no question, when one is asked outside it."""
    layout = exchange(record)
    return layout is not None and any(is_one_of(k, _ASKING) and meaning(k).fit < PHRASE for k in layout.context)


def _best_answer(answers: Sequence[Any], record: Record) -> tuple[int | None, str | None]:
    """Its place, which is None if all are marked as bad, and the key that decided. Without one, the first."""
    for key, value in record.items():
        is_pointer = _POINTER.fullmatch(schemas.own_name(key)) and type(value) is not bool
        if is_pointer and as_number(value) in range(len(answers)):
            return int(float(value)), key
    if not all(isinstance(answer, dict) for answer in answers):  # Their merits may be in a list beside them.
        lists = {key: value for key, value in record.items() if isinstance(value, list) and len(value) == len(answers)}
        answers = [{key: value[place] for key, value in lists.items()} for place in range(len(answers))]
    keys = {schemas.own_name(key).removesuffix("s"): key for answer in answers for key in answer}
    for name, key in ((name, keys[name]) for name in _MERITS if name in keys):
        merits = {}
        for place, answer in enumerate(answers):
            verdict, number = truth(answer.get(key)), as_number(answer.get(key))
            if (merit := verdict if number is None else -number if name in _RANKS else number) is not None:
                merits[place] = merit
        if name in _CORRECT and merits and not any(merits.values()):
            return None, key
        if merits and (name not in _SELECTED or any(merits.values())):  # One that nobody selected may still be good.
            return max(merits, key=merits.__getitem__), key
    return 0, None
