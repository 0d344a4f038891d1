"""Cuts conversations into pieces that fit a sequence, and keeps the pieces on disk.

A piece is a conversation in its own right, so that any template frames it as it would frame a prompt: the system
turn, some history, and the answers that are scored here and nowhere else.
"""

import bisect
import collections
import contextlib
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from reloom.data.cache import TokenCache
from reloom.data.entries import cached
from reloom.data.examples import Message
from reloom.data.ragged import ENCODED, Ragged, RaggedWriter, pack
from reloom.data.templates.base import Encoded, Template, answered, system_turns, tail

_EXCHANGE = (Message("user", "Hello"), Message("assistant", "Yes", True))


def conversation_pieces(cache: TokenCache, length: int, for_encoder: bool) -> tuple[Ragged, dict[str, int]]:
    """The pieces of all of a cache's conversations, and counts of what was split and cut."""

    def build(folder: Path) -> dict[str, int]:
        splitter = Splitter(cache.template, length, for_encoder)
        with contextlib.ExitStack() as files:
            writer = RaggedWriter(files, folder / "pieces", ENCODED)
            for index in range(cache.n_conversations):
                for piece in splitter.pieces(*cache.conversation(index)):
                    writer.add(pack(piece))
        return dict(splitter.counts)

    entry = cached(cache.root, "pieces", [cache.key, length, for_encoder], build)
    return Ragged(entry, "pieces", ENCODED), entry.facts


class Splitter:
    """An encoder reads every unscored token of an example, so `for_encoder` gives each answer a piece to itself."""

    def __init__(self, template: Template, length: int, for_encoder: bool) -> None:
        self._template, self._for_encoder = template, for_encoder
        self._size = length + 1  # The last token is a target only.
        self.counts: collections.Counter[str] = collections.Counter()
        one, two = (len(template.encode(_EXCHANGE * count).ids) for count in (1, 2))
        texts = sum(len(template.tokenizer.encode(message.content)) for message in _EXCHANGE)
        self._marker_tokens = (two - one - texts) / 2

    def pieces(self, messages: Sequence[Message], whole: Encoded) -> Iterator[Encoded]:
        answers = [index for index, message in enumerate(messages) if message.scored]
        if len(_trimmed(whole).ids) <= self._size and not (self._for_encoder and answers[1:]):
            yield _trimmed(whole)
            return
        self.counts["split_conversations"] += len(answers) > 1 and not self._for_encoder
        first = system_turns(messages)
        system, starts = messages[:first], [i for i, m in enumerate(messages) if i == first or m.role == "user"]
        # Estimated sizes choose each piece, and encoding it confirms the choice.
        texts = self._template.tokenizer.encode_batch([message.content for message in messages])
        before = [0, *itertools.accumulate(len(text) + self._marker_tokens for text in texts)]
        room = self._size - max(len(whole.ids) - before[-1], 0) - before[first]

        def earliest(tokens: float, latest: int) -> int:
            return min(bisect.bisect_left(starts, tokens, key=before.__getitem__), latest)

        done = 0
        while done < len(answers):
            answer = answers[done]
            own = bisect.bisect(starts, answer) - 1
            # History gets half of the room before later answers get any, and then whatever they leave.
            limit = before[starts[earliest(before[starts[own]] - room / 2, own)]] + room
            fitting = bisect.bisect(answers, limit, key=lambda index: before[index + 1]) - 1
            last = done if self._for_encoder else max(done, fitting)
            start, piece = earliest(before[answers[last] + 1] - room, own), None
            while before[answer] - before[starts[own]] <= 2 * self._size:
                history = [message._replace(scored=False) for message in messages[starts[start] : answer]]
                piece = _trimmed(self._template.encode([*system, *history, *messages[answer : answers[last] + 1]]))
                if len(piece.ids) <= self._size or (start, last) == (own, done):
                    break
                start, last = (start + 1, last) if start < own else (start, last - 1)
            if piece and len(piece.ids) <= self._size:
                yield piece
            else:
                near = bisect.bisect(before, before[answer] - 2 * self._size) - 1
                yield from self._cut([*system, *messages[max(starts[own], near) : answer]], messages[answer])
            done = last + 1

    def _cut(self, earlier: Sequence[Message], answer: Message) -> Iterator[Encoded]:
        """For an answer that does not fit even with its own question alone. The prompt gives way, down to a quarter."""
        earlier = [message._replace(scored=False) for message in earlier] or [Message("user", "")]
        ids, scored = self._template.encode([*earlier, answer])
        response, frame = ids[scored].tolist(), self._template.frame(earlier)
        room = max(self._size - len(response), self._size // 4 + 2)
        prompt = frame.within(room).ids
        self.counts["cut_prompts"] += len(prompt) < len(frame.ids)
        self.counts["split_responses"] += len(prompt) + len(response) > self._size
        done = 0
        while done < len(response):
            written = tail(response[max(0, done - self._size) : done], self._size // 4)
            if self._for_encoder:  # As in generation, what was written joins the context.
                known = frame._replace(context=tail(frame.context, room) + written).within(room).ids
            else:
                known = prompt + written
            part = response[done : done + self._size - len(known)]
            yield answered(known, part)
            done += len(part)


def _trimmed(encoded: Encoded) -> Encoded:
    """Without what follows the last scored token."""
    end = np.flatnonzero(encoded.scored).max(initial=0) + 1
    return Encoded(encoded.ids[:end], encoded.scored[:end])
