"""The one way from any container's records to examples. It accounts for every key, as used or as ignored."""

import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from reloom.data.examples import Conversation, Example, document
from reloom.data.readers import names, nesting
from reloom.data.readers.assembly import Examples
from reloom.data.readers.choosing import SAMPLE, Chooser, have_own_questions, listed_answers, parallel_question
from reloom.data.readers.conversations import may_be_conversation, unknown_turn_keys, with_conversation
from reloom.data.readers.file_report import Counter, FileReport
from reloom.data.readers.layout import Layout, recognise, select
from reloom.data.readers.names import find, is_named, listing, meaning
from reloom.data.readers.nesting import is_conversation, offer, opened
from reloom.data.readers.threads import Script, Tree, is_linked, scene_keys, script_keys, script_remedy
from reloom.data.readers.turns import Turns, is_turn, turn_keys
from reloom.data.readers.values import (
    BadRecordError,
    Record,
    as_number,
    as_text,
    decoded,
    is_broken_json,
    is_unicode,
    records_in,
)

_NAME_THEM = "Name them with -columns CONTEXT,RESPONSE or -columns TEXT"


class _Plain(NamedTuple):
    """Keys that were seen to give a bare pair or a document. Nearly every record of a large file has such."""

    context: tuple[str, ...]
    text: str
    counters: list[Counter]


def map_records(
    file: FileReport, records: Iterable[tuple[int, Any]], form: str, wanted: Sequence[str] | None = None
) -> Iterator[Example]:
    """`records` are numbered, and `form` names their container. `wanted` stands in for -columns or -turns."""
    return _Mapping(file, form, file.options.wanted if wanted is None else wanted).read(iter(records))


class _Mapping:
    def __init__(self, file: FileReport, form: str, wanted: Sequence[str]) -> None:
        self._file, self._form, self._wanted = file, form, wanted
        self._ignored, self._keep = file.options.listed("ignore"), file.options.kept
        self._turns = Turns(file)
        self._examples = Examples(file, self._turns, form)
        self._tree, self._script = Tree(file, self._turns), Script(file, self._turns)
        self._layout = functools.lru_cache(256)(self._find_layout)
        self._chooser = Chooser(file)
        self._plain: dict[tuple[str, ...], _Plain] = {}
        self._count = 0
        self._trail: list[str] = []  # Where in the record, for messages.

    def read(self, records: Iterator[tuple[int, Any]]) -> Iterator[Example]:
        first = list(itertools.islice(records, 1))
        if first and isinstance(first[0][1], dict) and recognise(tuple(first[0][1])).rivals:
            first += itertools.islice(records, SAMPLE)
        self._chooser.sample = [value for _, value in first]
        plain, number = self._plain, self._file.number
        for count, (line, value) in enumerate(itertools.chain(first, records), 1):
            if type(value) is dict and (known := plain.get(tuple(value))):
                keys, key, counters = known
                context, text = value[keys[0]] if len(keys) == 1 else _joined(value, keys), value[key]
                is_text = type(context) is type(text) is str and text.strip() and (context or not keys)
                is_text = is_text and (context or text)[0] not in "[{ "
                if is_text and ((context.isascii() and text.isascii()) or is_unicode(context + text)):
                    for counts, use in counters:
                        counts[use] += 1
                    if keys:
                        yield Conversation((context, text), (number, line))
                    else:
                        yield from document([text])
                    continue
            self._count = count
            yield from self._guarded(line, self._value(line, value))
        yield from self._tree.conversations()
        yield from self._script.conversations()

    def _guarded(self, line: int, examples: Iterator[Example]) -> Iterator[Example]:
        try:
            yield from examples
        except BadRecordError as error:
            place = [f"record {self._count}"] * (self._count > line) + self._trail[-3:]
            self._file.bad(line, error.args[0] + f" (in {', '.join(place)})" * bool(place), *error.args[1:])

    def _value(self, line: int, value: Any) -> Iterator[Example]:
        if type(value) is str and (self._wanted or offer(value) == nesting.EXAMPLES):
            value = decoded(value)
        if isinstance(value, str) and not self._wanted:
            value = {"text": value}
        elif is_conversation(value) and not self._file.options.turns:
            yield from self._examples.of(line, {"turns": value}, Layout((), "turns"), {}, has_turns=True)
            return
        elif records := records_in(value):
            yield from self._each(line, "item", (self._value(line, record) for record in records))
            return
        elif isinstance(value, list) and self._wanted:
            value = {str(place): item for place, item in enumerate(value, 1)}
        if not isinstance(value, dict):
            raise BadRecordError("the record is not a JSON object", "For rows that are lists give -columns 1,2")
        yield from self._record(line, value, {})

    def _each(self, line: int, name: str, parts: Iterable[Iterator[Example]]) -> Iterator[Example]:
        for index, examples in enumerate(parts, 1):
            self._trail.append(f"{name} {index}")
            yield from self._guarded(line, examples)
            self._trail.pop()

    def _record(self, line: int, record: Record, uses: dict[str, str]) -> Iterator[Example]:
        keys, layout = self._layout(tuple(record))
        if self._wanted and (layout is None or records_in(record[str(layout.text)])):
            for name in names.parted(self._wanted, keys):
                missing = layout is None and find(name, keys) is None
                if (missing or name.isdecimal()) and (step := self._toward(record, keys, name)):
                    yield from self._open(line, record, uses, *step)
                    return
        if layout is None:
            lacking = [name for name in names.parted(self._wanted, keys) if find(name, keys) is None]
            problem = f"the keys ({listing(keys)}) lack {' and '.join(lacking)}"
            raise BadRecordError(problem, "Check -turns" if self._file.options.turns else _NAME_THEM)
        if self._file.options.turns:
            if self._is_kept(line, record, uses):
                within = (self._count, *self._trail[:-1]) if self._trail else None
                yield from self._script.add(line, record, [*layout.context, str(layout.text)], within)
        elif layout.variants:
            for chosen in self._chooser.variants(line, record, layout, uses):
                yield from self._record(line, chosen, dict(uses))
        else:
            yield from self._settled(line, record, keys, layout, uses)

    def _toward(self, record: Record, keys: Sequence[str], name: str) -> tuple[str, bool] | None:
        return nesting.toward(
            record, [key for key in keys if not (name.isdecimal() and may_be_conversation(record[key]))], name
        )

    def _open(
        self, line: int, record: Record, uses: dict[str, str], key: str, by_place: bool = False
    ) -> Iterator[Example]:
        def inside(inner: Any) -> Iterator[Example]:
            yield from self._record(line, opened(record, key, inner), dict(uses))

        value = decoded(record[key])
        if by_place and isinstance(value, list):
            yield from inside({str(place): item for place, item in enumerate(value)})
        elif not by_place and (records := records_in(value)):
            yield from self._each(line, f"'{key.rpartition('.')[2]}'", map(inside, records))
        else:
            yield from inside(value)

    def _settled(
        self, line: int, record: Record, keys: tuple[str, ...], named: Layout, uses: dict[str, str]
    ) -> Iterator[Example]:
        """Checks what the names suggest against the values."""
        record, layout, has_turns = with_conversation(record, keys, named, bool(self._wanted))
        if not (has_turns or layout.context or self._wanted):
            if self._is_lone_turn(line, record, keys, uses):
                return
            is_text = layout.text is not None and not isinstance(record[layout.text], list | dict)
            inner = [key for key in keys if not is_text or isinstance(record[key], list)]
            if key := nesting.richest(record, inner, nesting.EXAMPLES if is_text else nesting.TEXTS):
                if meaning(key).word in names.CONVERSATION and (found := unknown_turn_keys(decoded(record[key]))):
                    remedy = f"Name the keys of who speaks and of the text, as with -turns {found} -assistant NAME"
                    raise BadRecordError(f"the turns in '{key}' have no known key for their role", remedy)
                yield from self._open(line, record, uses, key)
                return
        if layout.text is None:
            if [] in record.values() and self._trail:
                self._file.tally(line, "Records skipped whose lists are empty")
                return
            if conversations := [key for key in layout.conversations if meaning(key).word in names.CONVERSATION]:
                form = (
                    "valid JSON"
                    if is_broken_json(record[conversations[0]])
                    else "a list of objects with a role and content"
                )
                raise BadRecordError(f"'{conversations[0]}' is not {form}")
            raise BadRecordError(f"the keys ({listing(keys)}) name no known context and response", _NAME_THEM)
        for key in () if self._wanted else (*layout.context, *[layout.text] * (not has_turns)):
            if isinstance(record[key], dict) and any(meaning(f"{key}.{name}").word for name in record[key]):
                yield from self._open(line, record, uses, key)
                return
        answers = listed_answers(record[layout.text], layout.text) if layout.context else None
        if not has_turns and (key := parallel_question(record, layout)):
            self._file.choose(f"each text in '{key}' is answered by that in its place in '{layout.text}'")
            for question, answer in zip(record[key], record[layout.text], strict=True):
                yield from self._record(line, record | {key: question, layout.text: answer}, dict(uses))
        elif answers is not None and not (has_turns or self._wanted):
            if have_own_questions(answers):
                yield from self._open(line, record, uses, layout.text)
            else:
                for chosen in self._chooser.best(line, record, layout.text, answers, uses):
                    yield from self._record(line, chosen, uses)
        elif layout.rejected and not (layout.context or has_turns):
            raise BadRecordError(f"'{layout.text}' is no conversation, and no key names its prompt", _NAME_THEM)
        elif self._is_kept(line, record, uses):
            if layout.rivals:
                layout = self._chooser.fullest(record, layout)
            is_plain = layout is named and not (
                has_turns or uses or layout.beside or layout.conversations or layout.rejected
            )
            yield from self._examples.of(line, record, layout, uses, has_turns)
            if is_plain and len(self._plain) < 256 and _is_decided_by_names(keys, layout):
                self._plain[tuple(record)] = _Plain(layout.context, str(layout.text), self._examples.counters)

    def _is_lone_turn(self, line: int, record: Record, keys: tuple[str, ...], uses: dict[str, str]) -> bool:
        """A turn with a parent joins its tree. Nothing tells where the conversation of any other ends."""
        own, script = turn_keys(keys), script_keys(keys)
        if script and as_number(record[script[1]]) is not None:  # Such a `line` only numbers the row.
            script = script_keys(tuple(key for key in keys if key != script[1]))
        if "role" not in own or "text" not in own:
            is_spoken = False
        elif is_linked(own):  # Comments have parents and authors too, but no sides.
            is_spoken = is_turn(record) or names.fold(own["role"]) == "role" or bool(self._file.options.assistant)
        else:
            is_spoken = is_turn(record) and names.fold(own["role"]) != "author"
        if not (is_spoken or script):
            return False
        if not (is_spoken and is_linked(own)):
            found = script or [own["role"], own["text"], *scene_keys(keys)]
            raise BadRecordError("the record is a single turn of a script", script_remedy(found, record[found[0]]))
        self._file.choose(f"{self._form}; a reply tree, in which each answer follows its '{own['parent']}'")
        if self._is_kept(line, record, uses):
            self._tree.add(line, record, "")
        return True

    def _is_kept(self, line: int, record: Record, uses: dict[str, str]) -> bool:
        if not self._keep:
            return True
        name, values = self._keep
        if (key := find(name, tuple(record))) is None:
            raise BadRecordError(f"the keys ({listing(tuple(record))}) lack {name}", "Check -keep")
        uses[key] = "-keep"
        if not (is_kept := as_text(record[key], key).strip().casefold() in values):
            self._file.tally(line, f"Records left out by -keep {self._file.options.keep}")
        return is_kept

    def _find_layout(self, keys: tuple[str, ...]) -> tuple[tuple[str, ...], Layout | None]:
        """The keys that -ignore leaves, and their layout. None if those that were asked for are not there."""
        keys = tuple(key for key in keys if not any(is_named(key, name) for name in self._ignored))
        return keys, select(self._wanted, keys) if self._wanted else recognise(keys)


def _is_decided_by_names(keys: tuple[str, ...], layout: Layout) -> bool:
    if not layout.context:
        return "role" not in turn_keys(keys)
    words = {meaning(key).word for key in layout.context}
    return not meaning(str(layout.text)).plural and ("instruction" not in words or words.isdisjoint(names.QUESTION))


def _joined(record: Record, keys: tuple[str, ...]) -> Any:
    """The context, or None if the record may hold more than plain text."""
    if not keys:
        return None if list in map(type, record.values()) else ""
    texts = [record[key] for key in keys]
    is_text = all(type(text) is str and not text.startswith(("[", "{", " ")) for text in texts)
    return "\n\n".join(filter(str.strip, texts)) if is_text else None
