"""Which examples validate: copies stay on one side of the hold-out, and overlap with given validation data is found."""

import array
import dataclasses
import itertools
import random
import tempfile
import weakref
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping

from reloom.data.examples import PART_CHARACTERS, Conversation, Document, Example, Message, characters, continues
from reloom.data.notes import counted
from reloom.data.sequences import mix
from reloom.data.templates import Contents

_LONGEST_BREAK = 16  # Characters between two turns in a context, such as ' | ' or '\nAssistant: '.
_COMPARED = 20  # Characters of the turn before an answer.
_REMEMBERED = 2**17  # Examples, so that memory does not follow the corpus.
MANY_DOCUMENTS = 100  # From here on, whole documents are held out rather than the text's tail.
GREAT_SHARE = 0.05  # A long document that is more of the corpus than this would be missed, and swamp validation.
MOST_GROUPS = 2**17  # No more are remembered, so that memory does not follow the corpus.
_SPOOLED = 2**16
_THOUGHT_END = "</think>"
MIN_EXAMPLES = 10  # With fewer pairs or characters than these, all of them are needed for training.
MIN_CHARACTERS = 1000
_GREAT_GROUP = 4  # Times the mean size. A group that is this large, and a great share too, would swamp validation.
_ENDLESS = 100  # So many examples that carry on, in only a few groups, are running text rather than conversations.
_REMEDY = "Give -val to use your own."
_GOLDEN = 0x9E3779B1  # Multiplying by it spreads the CRCs of similar texts.
_MOST = 2**17  # Examples and lines, from the start of the validation data.
_SHORTEST_LINE = 32  # Shorter ones recur by chance.
_LINES_BY_CHANCE = 0.05  # As do some long ones, such as headings.

Placed = tuple[int, int, int, Example]  # The example's number, the characters before it in the corpus, and its group.


def placed(examples: Iterable[Example]) -> Iterator[Placed]:
    """A group is a hash of its first example. Two that collide merely stay together."""
    index, offset, previous = -1, 0, None
    group = conversation = digest = 0
    originals: dict[int, int] = {}  # A copy takes the group of its original, which may be a conversation's.
    for example in examples:
        is_document, texts = isinstance(example, Document), example.texts
        if not (is_document and continues(example)):
            index += 1
            is_rated = isinstance(example, Conversation) and example.feedback  # A prompt's answers stay together.
            before, digest = digest, zlib.crc32(normalised(texts[:-1] if is_rated else texts))
            if digest != before:
                if not _follows(example, previous):
                    conversation = originals.get(digest, digest)
                group = originals.get(digest, conversation)
                if len(originals) < _REMEMBERED and not is_document:
                    originals[digest] = group
        yield index, offset, group, example
        offset, previous = offset + sum(map(len, texts)), example


def normalised(texts: Iterable[str]) -> bytes:
    return "\0".join(map(str.strip, texts)).encode(errors="replace").lower()


def _follows(example: Example, previous: Example | None) -> bool:
    """Whether the example's context holds the exchange before it, as when each answer of a chat has its own line."""
    if isinstance(example, Document) or not isinstance(previous, Conversation) or not previous.texts[-1]:
        return False
    texts, exchange = example.texts, previous.texts[-2:]
    if example.given is None:  # A pair's earlier turns are all in one text.
        return exchange[-1] in texts[0] and previous.given is None and _quotes(texts[0], *exchange)
    return not previous.is_pair and any(texts[start : start + 2] == exchange for start in range(len(texts) - 2))


def _quotes(context: str, question: str, answer: str) -> bool:
    """The answer alone proves nothing: a prompt may list the labels that it allows."""
    for find in (context.rfind, context.find):
        start = find(answer)
        earliest = max(2, start - _LONGEST_BREAK)  # Where the question may end.
        if len(question) >= _COMPARED and question[-_COMPARED:] in context[max(0, earliest - _COMPARED) : start][:-1]:
            return True
        for end in range(min(start, _COMPARED) - 1, earliest - 1, -1):  # Breaks are mostly short.
            if question.endswith(context[:end]):
                return True
    return context == answer


class CorpusStats:
    """Counts a corpus, and draws an even, seeded sample of at most about `sample_characters` from it."""

    def __init__(self, examples: Iterable[Example], sample_characters: int, seed: int) -> None:
        self.examples = self.characters = 0
        self.followers = 0  # Examples that carry on from the one before, and are no copy of it.
        self.groups: dict[int, int] = {}  # How many examples each has, in the order they first appear.
        self.starts: list[tuple[int, int]] = []  # The group and the offset of the first few examples.
        answers = conversations = reasoning = False
        draw, rate, size = random.Random(seed).random, float(sample_characters > 0), 0
        kept: list[tuple[float, int, Placed]] = []
        long: dict[tuple[int, int], int] = {}  # The sizes of the documents in several parts that may still prove great.
        last: Placed | None = None
        self._spool, latest = tempfile.TemporaryFile(), array.array("I")  # noqa: SIM115
        weakref.finalize(self, self._spool.close)
        for item in placed(examples):
            index, offset, group, example = item
            length = sum(map(len, example.texts))
            self.examples, self.characters = index + 1, offset + length
            latest.append(group)
            if len(latest) == _SPOOLED:
                self._spool.write(latest)
                del latest[:]
            if is_talk := isinstance(example, Conversation):
                answers, given = True, example.given
                conversations = conversations or given is not None
                reasoning = reasoning or (any(map(_reasons, given)) if given else _THOUGHT_END in example.texts[1])
            if is_talk or not continues(example):
                self.followers += last is not None and group == last[2] and example.texts != last[3].texts
                start, last = offset, item
                if len(self.groups) < MOST_GROUPS or group in self.groups:
                    self.groups[group] = self.groups.get(group, 0) + 1
                if index < MANY_DOCUMENTS:
                    self.starts.append((group, offset))
            else:
                long = {other: n for other, n in long.items() if n > GREAT_SHARE * offset}
                long[index, group] = self.characters - start
            if (lot := draw()) < rate:
                if length > 2 * PART_CHARACTERS:  # Documents come in parts, but the others do not.
                    example = _excerpt(example)
                    item = index, offset, group, example
                cost = characters(example) + 16  # Tiny examples take memory too.
                kept.append((lot, cost, item))
                size += cost
                if size > sample_characters:
                    rate *= 0.8
                    kept = [entry for entry in kept if entry[0] < rate]
                    size = sum(entry[1] for entry in kept)
        self._spool.write(latest)
        self.contents = Contents(answers, conversations, reasoning)
        self.sample = [item for _, _, item in kept]
        self.great = {group for (_, group), n in long.items() if n > GREAT_SHARE * self.characters}  # Of documents.

    def each_group(self) -> Iterator[int]:
        """That of each example, in order. They are kept on disk, since finding them costs as much as reading does."""
        self._spool.seek(0)
        return itertools.chain.from_iterable(array.array("I", block) for block in iter(self._block, b""))

    def _block(self) -> bytes:
        return self._spool.read(4 * _SPOOLED)


def _reasons(message: Message) -> bool:
    return message.scored and (_THOUGHT_END in message.content or "reasoning_content" in message.fields)


def _excerpt(example: Example) -> Example:
    if isinstance(example, Conversation) and example.is_pair:
        return Conversation((example.texts[0][-PART_CHARACTERS:], example.texts[1][:PART_CHARACTERS]))
    return Document("\t".join(text[:PART_CHARACTERS] for text in example.texts)[: 16 * PART_CHARACTERS])


@dataclasses.dataclass(frozen=True)
class Holdout:
    """By default, nothing is held out."""

    note: str = ""
    is_held: Callable[[int], bool] | None = None  # Of a group.
    tail: int | None = None  # Or everything from this character on,
    shifts: Mapping[int, int] = dataclasses.field(default_factory=dict)  # where a copy lies over its original.

    def __bool__(self) -> bool:
        return self.is_held is not None or self.tail is not None

    def divide(self, examples: Iterable[Example], stats: CorpusStats) -> Iterator[tuple[bool, Example]]:
        """As `split`, for the whole corpus of `stats`."""
        if self.is_held is None:
            return self.split(placed(examples))
        # The padding lets reading reach its end, where it finds that a file has changed.
        return zip(
            itertools.chain(map(self.is_held, stats.each_group()), itertools.repeat(False)), examples, strict=False
        )

    def split(self, items: Iterable[Placed]) -> Iterator[tuple[bool, Example]]:
        """Each example, and whether it validates. The one that spans the tail's start is cut in two."""
        for index, offset, group, example in items:
            if self.tail is None:
                yield self.is_held is not None and self.is_held(group), example
            elif (offset := offset + self.shifts.get(index, 0)) > self.tail:
                yield True, example
            elif not isinstance(example, Document) or offset + len(example.text) <= self.tail:
                yield False, example
            else:
                if cut := self.tail - offset:
                    yield False, example._replace(text=example.text[:cut])
                yield True, Document(example.text[cut:])


def choose_holdout(stats: CorpusStats, share: float) -> Holdout:
    if not share:
        return _nothing("data.holdout is 0")
    if stats.contents.answers or stats.examples >= MANY_DOCUMENTS:
        return _whole_groups(stats, share)
    return _tail(share, *_without_copies(stats))


def _whole_groups(stats: CorpusStats, share: float) -> Holdout:
    sizes = stats.groups
    largest = stats.examples * max(GREAT_SHARE, _GREAT_GROUP / len(sizes))
    great = {*stats.great, *(group for group, size in sizes.items() if size > largest)}
    if len(sizes) >= MOST_GROUPS:  # Among so many, chance alone gives the share and an even spread.
        note = f"Held out about {share * 100:g}% of {counted(stats.examples, 'example')} for validation. {_REMEDY}"
        return Holdout(note, lambda group: group * _GOLDEN % 2**32 < share * 2**32 and group not in great)
    candidates = [group for group in sizes if group not in great]
    if len(candidates) < MIN_EXAMPLES:
        if stats.followers >= _ENDLESS:
            return _tail(share, stats.characters, {})
        return _nothing(f"There is too little {'different ' * (stats.examples > len(sizes))}data to hold any out")
    count = max(1, round(len(candidates) * share))
    held = {group for place, group in enumerate(candidates) if _is_drawn(place, len(candidates), count)}
    how = ", with their copies and the rest of their conversations" * (stats.examples > len(sizes))
    some = f"{sum(sizes[group] for group in held):,} of {counted(stats.examples, 'example')}"
    return Holdout(f"Held out {some}, evenly spread{how}, for validation. {_REMEDY}", held.__contains__)


def _is_drawn(place: int, candidates: int, count: int) -> bool:
    """One is drawn from each of `count` equal stretches."""
    stretch = ((place + 1) * count - 1) // candidates
    start, end = stretch * candidates // count, (stretch + 1) * candidates // count
    return place == start + mix(stretch) % (end - start)


def _without_copies(stats: CorpusStats) -> tuple[int, dict[int, int]]:
    """The characters of a few documents, each counted once, and how far each moves when the copies are dropped."""
    total, shifts = 0, {}
    originals: dict[tuple[int, int], int] = {}
    for index, ((group, start), (_, end)) in enumerate(itertools.pairwise([*stats.starts, (0, stats.characters)])):
        if (document := (group, end - start)) not in originals:
            originals[document], total = total, total + end - start
        shifts[index] = originals[document] - start
    return total, shifts


def _tail(share: float, characters: int, shifts: Mapping[int, int]) -> Holdout:
    if characters < MIN_CHARACTERS:
        return _nothing("There is too little data to hold any out")
    held = max(1, round(characters * share))
    note = f"Held out the last {share * 100:g}% of the text ({counted(held, 'character')}) for validation. {_REMEDY}"
    return Holdout(note, tail=characters - held, shifts=shifts)


def _nothing(reason: str) -> Holdout:
    return Holdout(f"{reason}, so validation uses the training data and will look too good. {_REMEDY}")


class Overlap:
    """An example counts if training has it whole, or as the start of a conversation. Text counts by its lines."""

    def __init__(self, validation: Iterable[Example]) -> None:
        self._examples: set[int] = set()
        self._lines: set[int] = set()
        for example in itertools.takewhile(lambda _: len(self._examples) + len(self._lines) < _MOST, validation):
            if isinstance(example, Document):
                self._lines.update(_lines(example))
            else:
                self._examples.update(_answers(example)[-1:])
        self._totals = len(self._examples), len(self._lines)

    def watch(self, training: Iterable[Example]) -> Iterator[Example]:
        """Passes the examples on, so that the comparison needs no pass of its own."""
        for example in training:
            if isinstance(example, Document):
                self._lines.difference_update(_lines(example) if self._lines else ())
            elif self._examples:
                self._examples.difference_update(_answers(example))
            yield example

    def counts(self) -> dict[str, tuple[int, int]]:
        """How many different examples and lines are shared, and of how many."""
        examples, lines = self._totals
        return {"examples": (examples - len(self._examples), examples), "lines": (lines - len(self._lines), lines)}

    def warning(self, is_of_val: bool = True) -> str:
        """Empty if there is nothing to warn of. Without `is_of_val`, it is of a source's own validation split."""
        examples, lines = self._totals
        if shared := examples - len(self._examples):
            found = f"{shared:,} of {examples:,} validation examples"
        elif (shared := lines - len(self._lines)) > _LINES_BY_CHANCE * lines:
            found = f"{shared:,} of {lines:,} lines of the validation text"
        else:
            return ""
        instead = "leave out -val" if is_of_val else "name only the train split's files"
        return (
            f"the training data also holds {found}, so validation will look too good. "
            f"Remove them from one side, or {instead} to have a share held out."
        )


def _lines(document: Document) -> Iterator[int]:
    lines = document.text.split("\n")
    return map(hash, lines if len(lines) == 1 else [line for line in lines if len(line) >= _SHORTEST_LINE])


def _answers(example: Conversation) -> list[int]:
    """For each answer, a hash of the turns up to it."""
    if example.is_pair:  # The same as below, only faster.
        return [hash(normalised(example.texts))]
    found, before = [], 0
    for start, (question, answer) in enumerate(itertools.pairwise(example.messages)):
        exchange = hash(normalised((question.content, answer.content)))
        before = hash((before, exchange)) if start else exchange
        found += [before] * answer.scored
    return found
