"""Reads for the objectives that do more than imitate: rejected answers, good and bad ones, and prompts alone."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

from reloom.data.examples import Conversation, Feedback, Message
from reloom.data.readers import schemas
from reloom.data.readers.files import Table, listing, quoted
from reloom.data.readers.judges import Judge, Survey
from reloom.data.readers.reading import Reading
from reloom.data.readers.rows import Row, Rows, kind
from reloom.data.readers.schemas import BESIDE, Layout, find, is_named, is_one_of, match, word_of
from reloom.data.readers.turns import Turns, packed, thumbs, turn_keys
from reloom.data.readers.values import BadRecordError, Record, as_text, decoded, truth, with_numbers

_NEEDS = {
    "pairs": "-objective dpo needs a chosen and a rejected answer, under keys such as prompt, chosen and rejected",
    "labels": "-objective kto needs answers marked good or bad, under keys such as prompt, completion and label",
    "prompts": "-objective grpo and -reward need prompts, under a key such as prompt",
}
_PROMPT_PARTS = "|".join(
    [
        *("instruction", "input", schemas.QUESTION, schemas.PASSAGE, schemas.TASK, schemas.MESSAGES, schemas.CHAT),
        *(BESIDE[use].partition("=")[0] for use in ("system turn", "earlier turns", "tools", "grounds")),
    ]
)
_EXPECTED = ("answer", "groundtruth|expected|reference", "solution", schemas.RESPONSE, schemas.CLASS)
_TURNS = ("turns", "open")
_UNANSWERED = "\0"  # The key of the answer that a prompt alone is read with.
_VERDICT = "verdict"


class _WrongKindError(BadRecordError):
    """The record may be sound, but is for another objective."""


class PromptRows(Rows):
    """A record's prompt is found as if an answer followed it. Its other keys may then hold anything."""

    def of(self, line: int, value: Any, trail: tuple[str, ...] = ()) -> Iterator[Row]:
        record = dict(zip(self._keys, value, strict=True)) if self._keys else value
        if isinstance(record, dict) and len(self.wanted) < 2:
            values = {key: decoded(x) if kind(decoded(x)) in _TURNS else x for key, x in record.items()}
            kinds = {key: kind(x) for key, x in values.items() if not self._is_ignored(key)}
            if (layout := self._prompt_layout(kinds)) and all(_may_ask(values[key]) for key in layout.context):
                layout = schemas.with_judges(layout._replace(name="prompts", response=_UNANSWERED), kinds)
                return iter([Row(line, values | {_UNANSWERED: "?"}, {}, trail, layout=layout)])
        return super().of(line, value, trail)

    def _prompt_layout(self, kinds: dict[str, str]) -> Layout | None:
        if self.wanted:
            key = find(self.wanted[0], tuple(kinds))
            return Layout("", (key,), "") if key and kinds[key] != "turns" else None
        if (whole := match(tuple(kinds), tuple(kinds.values()))) and whole.name == "quiz":
            return None
        parts = {key: sort for key, sort in kinds.items() if is_one_of(key, _PROMPT_PARTS)} | {"completion": "text"}
        layout = match(tuple(parts), tuple(parts.values()))
        return layout if layout and layout.context else None


def _may_ask(value: Any) -> bool:
    return not isinstance(value, list | dict) or kind(value) in _TURNS


class _KeepingBad(Judge):
    def is_good(self, row: Row) -> bool:
        return True


class _RatedTurns(Turns):
    """Keeps each answer's own thumbs, among its fields."""

    def turn(self, line: int, turn: Record, path: str, more_uses: Sequence[str] = ()) -> list[Message]:
        *results, last = super().turn(line, turn, path, more_uses)
        for use, key in turn_keys(tuple(turn), self._ignored).items():
            if last.scored and (verdict := thumbs(use, key, turn[key])) is not None:
                last = last._replace(extra=packed(last.fields | {_VERDICT: verdict}))
        return [*results, last]

    def _is_learnt(self, line: int, use: str, key: str, value: Any) -> bool:
        return thumbs(use, key, value) is not None or super()._is_learnt(line, use, key, value)


class FeedbackReading(Reading):
    """Each example has one answer, its last turn, and its `Feedback`."""

    def __init__(self, table: Table, survey: Survey, validates: bool) -> None:
        super().__init__(table, survey, validates)
        self._wanted, self._judge = self._file.options.feedback, _KeepingBad(table.file, survey, validates)
        if self._wanted == "prompts":
            self._rows = PromptRows(table)
        if self._wanted == "labels":
            self._turns = _RatedTurns(table.file)

    def examples(self) -> Iterator[Conversation]:
        yield from self._lines()
        for count, (line, record) in enumerate(self._table.records, 1):
            whole = dict(zip(self._table.keys, record, strict=True)) if self._table.keys else record
            for row in self._rows.of(line, record, (f"record {count}",) if count > line else ()):
                try:
                    yield from self._of_row(row, whole if isinstance(whole, dict) and not row.base else row.values)
                except BadRecordError as error:
                    if isinstance(error, _WrongKindError) and count == 1 and not self._file.options.skip_bad_lines:
                        raise self._file.error(line, "{}. {}.".format(*error.args)) from None
                    self._rows.bad(row, error)

    def _lines(self) -> Iterator[Conversation]:
        for number, (text, is_continued) in enumerate(self._table.documents, 1):
            if self._wanted != "prompts" or self._file.options.format != "lines" or is_continued:
                remedy = "If each line is a short prompt, add -format lines" * (self._wanted == "prompts")
                problem = f"{_NEEDS[self._wanted]}, and this is plain text"
                raise self._file.error(number, f"{problem}. {remedy or 'To learn it, leave out -objective'}.")
            yield Conversation((text.strip(), ""), (self._file.number, number), feedback=Feedback(label=None))

    def _of_row(self, row: Row, record: Record) -> list[Conversation]:
        if row.layout.name in ("script", "reply tree") or not (row.layout.context or self._is_talk(row)):
            raise self._wrong_kind(row)
        if row.layout.questions:
            row = row._replace(layout=self._with_question(row))
        if not (found := [example for example in self._examples(row) if isinstance(example, Conversation)]):
            return []
        if self._wanted == "prompts":
            if not "".join(found[-1].texts[:-1]).strip():
                raise BadRecordError("the prompt is empty")
            examples = [self._prompt(row, found[-1], record)]
        elif key := self._rejected_key(row):
            examples = self._compared(row, found[-1], key)
        elif self._wanted == "labels":
            examples = self._labelled(row, found[-1])
        else:
            raise self._wrong_kind(row)
        self._judge.once(("described", *row.uses.items()), lambda: Reading._describe(self, row))
        self._file.account(row.values, row.uses)
        return examples

    def _describe(self, row: Row) -> None:
        """It waits until the other keys have their uses."""

    def _wrong_kind(self, row: Row) -> BadRecordError:
        other = "use -objective kto" if self._verdict(row) is not None else "leave out -objective"
        problem = f"{_NEEDS[self._wanted]}, and this record has {listing(quoted(row.values))}"
        return _WrongKindError(problem, f"Give it what it lacks, or to learn it as it is, {other}")

    def _rejected_key(self, row: Row) -> str | None:
        """One that holds an answer, and not a flag."""
        if row.layout.name == "preference":
            return next(iter(row.layout.needs), None)
        ignored = self._file.options.listed("ignore")
        keys = (key for key in row.values if word_of(key) == "rejected" and not any(is_named(key, x) for x in ignored))
        return next((key for key in keys if row.values[key] and truth(row.values[key]) is None), None)

    def _compared(self, row: Row, chosen: Conversation, key: str) -> list[Conversation]:
        row.uses[key], other = "rejected answer", row._replace(layout=row.layout._replace(response=key), uses={})
        found = [
            example for example in self._answered(other, self._is_talk(other)) if isinstance(example, Conversation)
        ]
        better, worse = (_rated(example, Feedback()) for example in (chosen, (found or [chosen])[-1]))
        if better.messages == worse.messages:
            self._file.tally(row.line, "Records skipped whose two answers are the same")
        elif self._wanted == "labels":
            return [better, worse._replace(feedback=Feedback(label=False))]
        elif better.messages[:-1] != worse.messages[:-1]:
            self._file.tally(row.line, "Records skipped whose two conversations differ before their last answers")
        else:
            return [better._replace(feedback=Feedback(rejected=worse.messages[-1]))]
        return []

    def _verdict(self, row: Row) -> bool | None:
        """Of a key whose values over the whole file say only yes or no."""
        for sort, key in row.layout.judges:
            if sort != "split" and (verdict := truth(row.values[key])) is not None:
                values = self._survey.values(key).keys() - {"", "neutral", "none"}
                if all(truth(value) is not None for value in values):
                    row.uses[key] = "mark"
                    return verdict != (sort == "veto")
        return None

    def _labelled(self, row: Row, example: Conversation) -> list[Conversation]:
        verdicts = {i: turn.fields[_VERDICT] for i, turn in enumerate(example.messages) if _VERDICT in turn.fields}
        if (verdict := self._verdict(row)) is not None:
            verdicts.setdefault(len(example.messages) - 1, verdict)
        marks = [row.values[key] for sort, key in row.layout.judges if sort != "split"]
        if not verdicts:
            may_be_unrated = any(x in (None, "", "neutral", "none") for x in marks) or not row.layout.context
            if not may_be_unrated:
                raise self._wrong_kind(row)
            self._file.tally(row.line, "Records skipped that mark no answer good or bad, as -objective kto needs")
        return [_rated(example, Feedback(label=verdict), place) for place, verdict in verdicts.items()]

    def _prompt(self, row: Row, example: Conversation, record: Record) -> Conversation:
        columns = {key.rpartition(".")[2]: with_numbers(x) for key, x in record.items() if key != "prompt"}
        is_chat = not row.layout.context or any(kind(row.values[key]) in _TURNS for key in row.layout.context)
        if row.values.pop(_UNANSWERED, None):
            del row.uses[_UNANSWERED]
            answer = self._expected(row)
            messages = example.given and (*example.given[:-1], Message("assistant", answer, True))
            example = Conversation((*example.texts[:-1], answer), example.place, messages)
        row.uses.update({key: "reward's columns" for key in row.values if key not in row.uses})
        label = True if example.texts[-1].strip() else None
        return _rated(example, Feedback(label, None, json.dumps(columns, default=str), is_chat))

    def _expected(self, row: Row) -> str:
        for key in (key for names in _EXPECTED for key in row.values if key not in row.uses and is_one_of(key, names)):
            value = row.values[key]
            if not isinstance(value, list | dict) or kind(value) == "turns":
                row.uses[key] = "expected answer"
                is_text = not isinstance(value, list | dict)
                return as_text(value, key) if is_text else self._turns.of(row.line, value, key)[-1].content
        return ""


def _rated(example: Conversation, feedback: Feedback, place: int = -1) -> Conversation:
    """Up to the answer at `place`, which alone is scored."""
    if example.given is None:
        return example._replace(feedback=feedback)
    turns = [
        turn._replace(scored=False, extra=packed({key: x for key, x in turn.fields.items() if key != _VERDICT}))
        for turn in example.given[: place + 1 or None]
    ]
    return Conversation.of([*turns[:-1], turns[-1]._replace(scored=True)], example.place)._replace(feedback=feedback)
