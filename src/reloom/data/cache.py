"""Encoded examples on disk, in two forms.

What the template only wraps (documents, and pairs under Reloom's own templates) is stored bare: one file of ids, with
an index of where each lies. Any other conversation is stored as the sequences that the template makes of it, each with
a mask and with its messages, from which one that is too long is framed again in pieces. An example with
feedback is stored apart from both, as its record and the ids of its prompt and its answers.
"""

import collections
import contextlib
import dataclasses
import functools
import hashlib
import itertools
import json
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from reloom.data.entries import Entry, digest
from reloom.data.examples import Conversation, Document, Example, Feedback, Message, characters
from reloom.data.templates.base import Encoded, Template
from reloom.data.templates.forms import TOOLS_OPENING

ENCODED = "<u4"  # An id, with whether it is scored in the lowest bit.
_RARE = 0.01  # So small a share of the answers teaches nothing, and may be a stray ` | ` in a question.
_BATCH_CHARACTERS = 1 << 20
_EXAMPLE_COST = 16  # In characters, so that a batch of very short examples stays small too.
_IN_FLIGHT = 2  # While one batch is in Python, the other keeps the cores busy.
_START, _RESPONSE, _IS_PAIR = range(3)  # The index's columns. A last row marks the end.


class RaggedWriter:
    def __init__(self, files: contextlib.ExitStack, path: Path, dtype: str) -> None:
        self._values, self._ends = (files.enter_context(open(f"{path}{end}", "wb")) for end in ("", ".ends"))  # noqa: SIM115
        self._dtype, self._size = dtype, 0
        self._ends.write(bytes(8))

    def add(self, values: np.ndarray) -> None:
        self._size += len(values)
        self._values.write(values.astype(self._dtype).tobytes())
        self._ends.write(self._size.to_bytes(8, "little"))


class Ragged:
    def __init__(self, entry: Entry, name: str, dtype: str) -> None:
        self.values, self._ends = entry.array(name, dtype), entry.array(f"{name}.ends", "<i8")

    def __len__(self) -> int:
        return len(self._ends) - 1

    def __getitem__(self, index: int) -> np.ndarray:
        return self.values[self._ends[index] : self._ends[index + 1]]

    def lengths(self, indices: np.ndarray) -> np.ndarray:
        return self._ends[indices + 1] - self._ends[indices]


def pack(encoded: Encoded) -> np.ndarray:
    return encoded.ids << 1 | encoded.scored


def unpack(values: np.ndarray) -> Encoded:
    return Encoded((values >> 1).astype(np.int32), (values & 1).astype(bool))


class RatedExample(NamedTuple):
    """An example with `Feedback`, as a cache gives it back."""

    prompt: tuple[Message, ...]
    answer: str
    label: bool | None
    columns: dict[str, Any]
    is_chat: bool


class TokenCache:
    """`kind` is 'pairs' if any example has an answer, else 'text'. Conversations are numbered with the pairs first."""

    def __init__(self, entry: Entry, name: str, template: Template) -> None:
        facts = entry.facts[name]
        self.root, self.key = entry.folder.parent, f"{entry.folder.name}/{name}"
        self.n_pairs: int = facts["pairs"]
        self.n_answers: int = facts["answers"]
        self.n_unknown: int = facts["unknown"]
        self.n_rated: int = facts["rated"]
        self.n_bad: int = facts["bad"]
        self.unused_feedback: str = entry.facts.get("notes", {}).get("unused_feedback", "")
        self.kind = "pairs" if self.n_answers or self.n_rated else "text"
        # What the model will have seen, once it has trained on this too.
        history = 0 if template.history == 0 and self.kind == "pairs" and not facts["converses"] else None
        knows_tools = template.knows_tools or facts["tools"]
        self.template = dataclasses.replace(template, kind=self.kind, history=history, knows_tools=knows_tools)
        self._tokens = entry.array(f"{name}.tokens", facts["dtype"])
        self._index = entry.array(f"{name}.index", "<i8").reshape(-1, 3)
        self._conversations = Ragged(entry, f"{name}.conversations", ENCODED)
        self._messages = Ragged(entry, f"{name}.messages", "u1")
        self.n_bare, self.n_framed = len(self._index) - 1, len(self._conversations)
        self.n_documents = self.n_bare - self.n_pairs
        self.n_tokens = len(self._tokens) + len(self._conversations.values)
        files = ["tokens", "index", *(["conversations", "conversations.ends"] if self.n_framed else [])]
        self._rated, self._rated_ids = Ragged(entry, f"{name}.rated", "u1"), Ragged(entry, f"{name}.rated_ids", "<i4")
        if self.n_rated:
            self.n_tokens, files = len(self._rated_ids.values), ["rated", "rated_ids", "rated_ids.ends"]
        self.fingerprint = digest([facts["dtype"], *(entry.digests[f"{name}.{file}"] for file in files)])
        self.text_fingerprint: str = facts["text"]  # The same with any tokenizer.

    def __len__(self) -> int:
        return self.n_rated or self.n_bare + self.n_framed

    def rated(self, index: int) -> RatedExample:
        prompt, *rest = json.loads(self._rated[index].tobytes())
        return RatedExample(tuple(Message(*fields) for fields in prompt), *rest)

    def feedback_ids(self, index: int) -> list[list[int]]:
        """Those of a rated example's prompt, its answer, and the rejected one, which may be empty."""
        return [self._rated_ids[3 * index + part].tolist() for part in range(3)]

    def feedback_lengths(self) -> np.ndarray:
        """The same for all, with lengths in place of ids."""
        return self._rated_ids.lengths(np.arange(3 * self.n_rated)).reshape(-1, 3)

    def messages(self, index: int) -> tuple[Message, ...]:
        """Those of a conversation, as the template adapted it."""
        if index < self.n_pairs:
            return Conversation(tuple(map(self.decode, self.bare(self._pairs[index])[:2]))).messages
        return tuple(Message(*fields) for fields in json.loads(self._messages[index - self.n_pairs].tobytes()))

    def answer_places(self) -> Iterator[tuple[int, int]]:
        """For each answer, its conversation and its place among the messages."""
        yield from zip(range(self.n_pairs), itertools.repeat(1))
        for index in range(self.n_pairs, self.n_pairs + self.n_framed):
            yield from ((index, place) for place, message in enumerate(self.messages(index)) if message.scored)

    def decode(self, ids: np.ndarray) -> str:
        """The text that was encoded as these bare ids."""
        tokenizer = self.template.tokenizer
        return tokenizer.decode(ids).removeprefix(" " * tokenizer.adds_space)

    def framed(self, index: int) -> tuple[tuple[Message, ...], Encoded]:
        return self.messages(self.n_pairs + index), unpack(self._conversations[index])

    def bare(self, index: int) -> tuple[np.ndarray, np.ndarray, bool]:
        """Views of the context's ids and the response's, and whether it is a pair. A document is all response."""
        index = range(self.n_bare)[index]
        (start, response, is_pair), (end, _, _) = self._index[index : index + 2].tolist()
        return self._tokens[start:response], self._tokens[response:end], bool(is_pair)

    def shapes(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The same for many at once, with lengths in place of ids."""
        rows, ends = self._index[indices], self._index[indices + 1, _START]
        return rows[:, _RESPONSE] - rows[:, _START], ends - rows[:, _RESPONSE], rows[:, _IS_PAIR] > 0

    @functools.cached_property
    def _pairs(self) -> np.ndarray | range:
        return np.flatnonzero(self._index[:, _IS_PAIR]) if self.n_documents else range(self.n_pairs)


class CacheWriter:
    """Encodes batches on all cores while its caller reads on, and writes them in order."""

    def __init__(self, folder: Path, name: str, template: Template) -> None:
        self._template, self._tokenizer = template, template.tokenizer
        self.facts: dict[str, Any] = {"dtype": "<u2" if self._tokenizer.vocab_size <= 1 << 16 else "<u4"}
        self.facts.update(pairs=0, answers=0, unknown=0, rated=0, bad=0, tools=False)
        self._later_answers = 0  # Those that follow an earlier exchange.
        self._batch: list[Example] = []
        self._text = hashlib.sha256()
        self.n_examples = self._characters = self._written = 0
        self._pending: collections.deque[Future[tuple[np.ndarray, np.ndarray]]] = collections.deque()
        with contextlib.ExitStack() as stack:
            self._tokens = stack.enter_context((folder / f"{name}.tokens").open("wb"))
            self._index = stack.enter_context((folder / f"{name}.index").open("wb"))
            self._conversations = RaggedWriter(stack, folder / f"{name}.conversations", ENCODED)
            self._messages = RaggedWriter(stack, folder / f"{name}.messages", "u1")
            self._rated = RaggedWriter(stack, folder / f"{name}.rated", "u1")
            self._rated_ids = RaggedWriter(stack, folder / f"{name}.rated_ids", "<i4")
            self._workers = stack.enter_context(ThreadPoolExecutor(_IN_FLIGHT))
            self._resources = stack.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        with self._resources:
            if error_type is None:
                self._submit()
                while self._pending:
                    self._write_oldest()
                self._index.write(np.array([self._written, self._written, 0], "<i8").data)
                self.facts["converses"] = self._later_answers >= _RARE * max(self.facts["answers"], self.facts["rated"])
                self.facts["text"] = self._text.hexdigest()[:16]

    def add(self, example: Example) -> None:
        """Takes what the template's `adapt` gave, or an example with feedback."""
        if isinstance(example, Conversation) and example.feedback:
            self._add_rated(example, example.feedback)
        elif isinstance(example, Document) or example.is_pair:
            self._batch.append(example)
            self._characters += characters(example) + _EXAMPLE_COST
        else:
            self._add_framed(example)
        self.n_examples += 1
        if self._characters >= _BATCH_CHARACTERS:
            self._submit()

    def _add_framed(self, conversation: Conversation) -> None:
        said = (turn.content + chr(turn.scored) for turn in conversation.messages if turn.role != "system")
        self._text.update("".join(said).encode(errors="replace"))
        for messages, encoded in self._template.sequences(conversation.messages):
            self._conversations.add(pack(encoded))
            self._messages.add(np.frombuffer(json.dumps(messages, ensure_ascii=False).encode(), np.uint8))
            self.facts["answers"] += sum(message.scored for message in messages)
            self._count_unknown(encoded.ids)
        self.facts["tools"] |= "tools" in conversation.messages[0].fields
        self._later_answers += sum(self._template.follows_turns([conversation]))

    def _add_rated(self, example: Conversation, feedback: Feedback) -> None:
        prompt, answer = example.messages[:-1] or (Message("user", ""),), example.messages[-1]
        parts = [np.array(self._template.with_kind("pairs").frame(prompt).ids)]
        for turn in (None if feedback.label is None else answer, feedback.rejected):
            ids, scored = self._template.encode([*prompt, turn]) if turn else (np.arange(0), np.arange(0))
            parts.append(ids[scored])
        for ids in parts:
            self._rated_ids.add(ids)
        record = json.dumps([prompt, answer.content, feedback.label, json.loads(feedback.columns), feedback.is_chat])
        self._rated.add(np.frombuffer(record.encode(), np.uint8))
        self._text.update(json.dumps([record, feedback.rejected]).encode())
        self.facts["rated"] += 1
        self.facts["bad"] += feedback.label is False
        if not feedback.label:  # Otherwise it comes again, as an ordinary example.
            self.facts["tools"] |= "tools" in example.messages[0].fields
            self._later_answers += sum(turn.role != "system" for turn in prompt) > 1

    def _submit(self) -> None:
        if self._batch:
            texts = ["\0".join(example.texts) for example in self._batch]  # As `_add_framed` would spell a pair.
            self._text.update("\1".join([*texts, ""]).encode(errors="replace"))
            self._pending.append(self._workers.submit(self._encode, self._batch))
            pairs = [example for example in self._batch if isinstance(example, Conversation)]
            if not self._template.has_roles:  # Only then can a context hold several turns.
                self._later_answers += sum(self._template.follows_turns(pairs))
                self.facts["tools"] |= any(TOOLS_OPENING in pair.texts[0] for pair in pairs)
            self._batch, self._characters = [], 0
        if len(self._pending) > _IN_FLIGHT:
            self._write_oldest()

    def _encode(self, batch: list[Example]) -> tuple[np.ndarray, np.ndarray]:
        """The batch's ids, and its rows of the index, counted from its own start."""
        both: list[str] = []
        is_pair, continued = [], []
        for example in batch:
            is_pair.append(isinstance(example, Conversation))
            continued.append(isinstance(example, Document) and example.continued)
            both += example.texts if isinstance(example, Conversation) else ("", example.text)
            if continued[-1] and self._tokenizer.adds_space:  # It puts back the space at which a document was cut.
                both[-1] = both[-1].removeprefix(" ")
        encoded = self._tokenizer.encode_batch(both)
        lengths = np.fromiter(map(len, encoded), np.int64, len(encoded))
        starts = (np.cumsum(lengths) - lengths).reshape(-1, 2)
        index = np.column_stack([starts, is_pair])[~np.array(continued)]
        return np.concatenate(encoded), index

    def _write_oldest(self) -> None:
        tokens, index = self._pending.popleft().result()
        index[:, [_START, _RESPONSE]] += self._written
        self._index.write(index.astype("<i8").tobytes())
        self._tokens.write(tokens.astype(self.facts["dtype"]).tobytes())
        self._written += len(tokens)
        for name in ("pairs", "answers"):
            self.facts[name] += int(index[:, _IS_PAIR].sum())
        self._count_unknown(tokens)

    def _count_unknown(self, tokens: np.ndarray) -> None:
        if self._tokenizer.changes:
            self.facts["unknown"] += int(np.count_nonzero(tokens == self._tokenizer.unknown_id))
