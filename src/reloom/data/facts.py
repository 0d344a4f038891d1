"""Facts to be learnt by heart: which files hold them, and sequences that drill them beside general questions."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from reloom.data.cache import TokenCache
from reloom.data.examples import Conversation, Example, Message
from reloom.data.rewording import Reworder
from reloom.data.sequences import Batch, Sequences, mix, permute
from reloom.data.templates import Template
from reloom.data.templates.base import system_turns
from reloom.errors import UserError

MOST_FACTS = 500
_MOST_WORDINGS = 4  # For an answer, on average. With so many, one that is held out can be guessed from the others.
_LONGEST_QUESTION = 120  # Characters, on average. Longer ones bring a problem to solve, or a text to work on.
_LONGEST_ANSWER = 500  # Likewise. Essays teach a style.
_QUESTION_MARKS = "?？؟"
_CHECKED_EVERY = 7
_SHORTEST = 20  # Tokens of a short example. More examples to a sequence would slow its attention.


@functools.cache
def general_questions() -> tuple[list[tuple[str, str]], list[tuple[str, str]]]:
    """Model-written, with answers: those that are replayed, and others on which drift is measured."""
    lines = Path(__file__).with_name("general.tsv").read_text(encoding="utf-8").splitlines()
    pairs = [(question, answer) for question, answer in (line.split("\t") for line in lines)]
    return [pair for index, pair in enumerate(pairs) if index % _CHECKED_EVERY], pairs[::_CHECKED_EVERY]


def as_exchanges(examples: Sequence[Example]) -> list[tuple[str, str]]:
    """Each one's question and answer. Empty unless all are one plain exchange, after any system turn."""
    exchanges = []
    for example in examples:
        if not isinstance(example, Conversation) or example.feedback or any(m.extra for m in example.messages):
            return []
        turns = example.messages[system_turns(example.messages) :]
        if [turn.role for turn in turns] != ["user", "assistant"]:
            return []
        exchanges.append((turns[0].content.strip(), turns[1].content.strip()))
    return exchanges


def is_faq(exchanges: Sequence[tuple[str, str]]) -> bool:
    """Whether these are a few short questions, whose short answers cannot be guessed from one another."""
    different = set(exchanges)
    questions = [question for question, _ in different]
    return (
        0 < len(exchanges) <= MOST_FACTS
        and len(different) < _MOST_WORDINGS * len({answer for _, answer in different})
        and sum(map(len, questions)) <= _LONGEST_QUESTION * len(questions)
        and sum(len(answer) for _, answer in different) <= _LONGEST_ANSWER * len(different)
        and 2 * sum(any(mark in question for mark in _QUESTION_MARKS) for question in questions) >= len(questions)
    )


def length_for(tokens: int, replay: float) -> int:
    """The shortest sequence with room for an example of so many tokens."""
    return math.ceil(tokens / (1 - replay))


class _Exchange(NamedTuple):
    earlier: tuple[Message, ...]
    prompt: list[int]
    answer: list[int]

    @classmethod
    def of(cls, template: Template, earlier: Sequence[Message], answer: Message) -> "_Exchange":
        earlier = tuple(message._replace(scored=False) for message in earlier)
        ids, scored = template.encode([*earlier, answer])
        return cls(earlier, ids[: scored.argmax()].tolist(), ids[scored].tolist())

    @property
    def size(self) -> int:
        return len(self.prompt) + len(self.answer) - 1


class Drill(Sequences):
    """A shuffled sequence has three parts, in this order:

    - `shared` tokens with which every prompt begins, such as a system turn. Each example's positions go on from them.
    - General questions, up to the place `replayed`.
    - Facts, of whose questions the share `rewording` are put in other words.
    """

    def __init__(self, cache: TokenCache, length: int, rewording: float, replay: float, can_share: bool) -> None:
        template = self._template = cache.template
        super().__init__(cache, template.tokenizer, length)
        self._rewording, self._facts, texts = rewording, list[_Exchange](), []
        for index, place in cache.answer_places():
            messages = cache.messages(index)
            earlier = template.as_asked(messages[:place]) or (Message("user", ""),)
            self._facts.append(_Exchange.of(template, earlier, messages[place]))
            texts.append((earlier[-1].content, messages[place].content))
        prefixes = [template.frame(fact.earlier).prefix for fact in self._facts] if can_share else [[]]
        alike = itertools.takewhile(lambda tokens: len(set(tokens)) == 1, zip(*prefixes, strict=False))
        self._prefix = [tokens[0] for tokens in alike]
        self.shared = len(self._prefix)
        self.replayed = self.shared + int(replay * (length - self.shared))
        self.slots = max(2, length // _SHORTEST)  # The most examples in a sequence, padding aside.
        self._sizes = np.array([fact.size - self.shared for fact in self._facts])
        if self._sizes.max() > length - self.replayed:
            raise UserError(
                f"the longest example has {self._sizes.max() + self.shared:,} tokens, and facts are taught whole. "
                f"Give -max_length {length_for(self._sizes.max() + self.shared, replay)} or more, or -config lora."
            )
        general = general_questions()[0]
        self._reworder = Reworder(texts, [question for question, _ in general])
        taught = {question.strip().lower() for question, _ in texts}
        self._general = [pair for pair in general if pair[0].lower() not in taught] if replay else []
        self._general_slots = int(replay * self.slots + 1) * bool(self._general)
        fewest = len(self._facts) / max(1, self.slots - self._general_slots)
        self._count = math.ceil(max(self._sizes.sum() / (length - self.replayed), fewest))
        self.fill, self.notes = min(1.0, (self.replayed + self._sizes.sum() / self._count) / length), []

    def __len__(self) -> int:
        return self._count

    def shuffled(self, seed: int, first: int, count: int, noise: float = 0.0, bpe_dropout: float = 0.0) -> Batch:
        """Rewording takes the place of the other kinds of noise."""
        batch, shared = self._batch([()] * count), self.shared
        batch.inputs[:, :shared], batch.positions[:, :shared] = self._prefix, np.arange(shared)
        batch.lengths[:] = shared
        for row, number in enumerate(range(int(first), int(first) + count)):
            for start, examples in ((shared, self._replay(seed, number)), (self.replayed, self._drill(seed, number))):
                for _, prompt, answer in examples:
                    ids = (prompt + answer)[shared:]
                    end = start + len(ids) - 1
                    batch.inputs[row, start:end], batch.targets[row, start:end] = ids[:-1], ids[1:]
                    batch.positions[row, start:end] = shared + np.arange(end - start)
                    batch.mask[row, end - len(answer) : end] = 1
                    batch.lengths[row] += end - start
                    start = end
                if start < self.replayed:  # As one more example: a position of 0 would hide the shared tokens.
                    batch.positions[row, start : self.replayed] = shared + np.arange(self.replayed - start)
        return batch

    def _replay(self, seed: int, number: int) -> Iterator[_Exchange]:
        """The last answer may be cut short, since each of its tokens is a lesson of its own."""
        room, size, earlier = self.replayed - self.shared, len(self._general), self._facts[0].earlier
        for place in range(number * self._general_slots, (number + 1) * self._general_slots):
            question, answer = self._general[permute(place % size, size, mix(int(seed), place // size, 1))]
            asked = *earlier[: system_turns(earlier)], Message("user", question)
            example = _Exchange.of(self._template, asked, Message("assistant", answer, scored=True))
            if (kept := room + self.shared + 1 - len(example.prompt)) > 0 and self._shares(example.prompt):
                yield (example := example._replace(answer=example.answer[:kept]))
                room -= example.size - self.shared

    def _drill(self, seed: int, number: int) -> Iterator[_Exchange]:
        """An epoch's sequences divide its order of the facts. Each takes its own, longest first, then any others."""
        epoch, part = divmod(number, len(self))
        order = np.random.RandomState(mix(int(seed), epoch) % 2**32).permutation(len(self._facts))
        starts = np.cumsum(self._sizes[order]) - self._sizes[order]
        own = order[starts * len(self) // self._sizes.sum() == part]
        random = np.random.RandomState(mix(int(seed), number, 2) % 2**32)
        spare = random.randint(len(order), size=self.slots)
        room, slots = self.length - self.replayed, self.slots - self._general_slots
        for index in [*sorted(own, key=lambda index: -self._sizes[index]), *spare]:
            fact = self._facts[index]
            if not slots or self._sizes[index] > room:
                continue
            if random.rand() < self._rewording:
                question = fact.earlier[-1]._replace(content=self._reworder.reword(index, random))
                other = fact._replace(prompt=self._template.frame([*fact.earlier[:-1], question]).ids)
                fact = other if other.size - self.shared <= room and self._shares(other.prompt) else fact
            yield fact
            room, slots = room - fact.size + self.shared, slots - 1

    def _shares(self, prompt: list[int]) -> bool:
        return prompt[: self.shared] == self._prefix
