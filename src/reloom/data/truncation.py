"""Fits conversations to a length, for training and for generation alike."""

import bisect
import collections
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from reloom.data.examples import Message
from reloom.data.templates.base import Encoded, Frame, Template, answered, system_turns, tail

_CLOSING_TOKENS = 8  # Enough for the markers between a system turn and the next.
_EXCHANGE = (Message("user", "Hello"), Message("assistant", "Yes", True))


class Fitted(NamedTuple):
    frame: Frame
    messages: tuple[Message, ...]  # The turns that were kept, uncut. A frame that was given has none.


def fit(
    template: Template,
    prompt: Sequence[Message] | Frame,
    room: int,
    longest: int | None = None,
    most_framing: int | None = None,
) -> Fitted:
    """Shortens a prompt to `room` tokens: by its oldest turns, then by the start of the rest, then by its system turn.

    If dropping turns brings it within `longest`, no turn is cut. `most_framing` limits the system turn and the markers;
    by default they leave the context up to half of the room.
    """
    if isinstance(prompt, Frame):
        frame, messages = prompt, tuple[Message, ...]()
    else:
        starts = turn_starts(template, prompt)[-(longest or room) :]
        messages = _newest_turns(prompt, starts, lambda turns: len(template.frame(turns).ids) <= room)
        frame = template.frame(messages)
    if frame.framing + len(frame.context) > (longest or room):
        frame = cut_framing(frame, room - min(len(frame.context), room // 2) if most_framing is None else most_framing)
        frame = frame._replace(context=tail(frame.context, room - frame.framing))
    return Fitted(frame, messages)


def turn_starts(template: Template, messages: Sequence[Message]) -> list[int]:
    """Where what follows the system turn may begin."""
    first, anywhere = system_turns(messages), not template.has_roles
    return [first, *(i for i in range(first + 1, len(messages)) if anywhere or messages[i].role == "user")]


def cut_framing(frame: Frame, most: int) -> Frame:
    """Cuts the end of a system turn that would leave the rest no room. One token on each side always stays."""
    most = max(most, 2)
    if frame.framing <= most:
        return frame
    suffix = frame.suffix[1 - most :]
    room = most - len(suffix)
    closing = min(room // 2, _CLOSING_TOKENS)
    return Frame(frame.prefix[: room - closing] + tail(frame.prefix, closing), frame.context, suffix)


def pair_room(length: int, response: Any) -> Any:
    """The room for the prompt of a pair in a sequence, for numbers or arrays.

    The response comes first. If it cannot fit anyway, a quarter of the sequence still says what it answers.
    """
    room = length - response
    return room * (room >= 2) + (length // 4 + 2) * (room < 2)


def _newest_turns(
    messages: Sequence[Message], starts: Sequence[int], fits: Callable[[tuple[Message, ...]], bool]
) -> tuple[Message, ...]:
    """The system turn, and the turns from the first of `starts` at which they fit, else from the last."""
    system = messages[: system_turns(messages)]
    found = bisect.bisect_left(starts, True, hi=len(starts) - 1, key=lambda start: fits((*system, *messages[start:])))
    return (*system, *messages[starts[found] :])


class Splitter:
    """Cuts a training conversation into pieces that fit a sequence.

    A piece is a conversation in its own right, so that any template frames it as it would frame a prompt: the system
    turn, some history, and the answers that are scored here and nowhere else. An encoder reads every unscored token of
    an example, so `for_encoder` gives each answer a piece to itself.
    """

    def __init__(self, template: Template, length: int, for_encoder: bool) -> None:
        self._template, self._for_encoder = template, for_encoder
        self._size = length + 1  # The last token is a target only.
        self.counts: collections.Counter[str] = collections.Counter()
        one, two = (len(template.sequences(_EXCHANGE * count)[-1].encoded.ids) for count in (1, 2))
        texts = sum(len(template.tokenizer.encode(message.content)) for message in _EXCHANGE)
        self._marker_tokens = (two - one - texts) / 2

    def pieces(self, messages: Sequence[Message], whole: Encoded) -> Iterator[Encoded]:
        answers = [index for index, message in enumerate(messages) if message.scored]
        if len(_trimmed(whole).ids) <= self._size and not (self._for_encoder and answers[1:]):
            yield _trimmed(whole)
            return
        self.counts["split_conversations"] += len(answers) > 1 and not self._for_encoder
        first = system_turns(messages)
        system, starts = messages[:first], turn_starts(self._template, messages)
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
            start, piece = earliest(before[answers[last] + 1] - room, own), list[Encoded]()
            while before[answer] - before[starts[own]] <= 2 * self._size:
                history = [message._replace(scored=False) for message in messages[starts[start] : answer]]
                turns = [*system, *history, *messages[answer : answers[last] + 1]]
                piece = self._encode(turns)
                if not self._fits(piece) and start < own:
                    later = [first + place - starts[start] for place in starts[start + 1 : own + 1]]
                    piece = self._encode(_newest_turns(turns, later, lambda t: self._fits(self._encode(t))))
                if self._fits(piece) or last == done:
                    break
                start, last = own, last - 1
            if piece and self._fits(piece):
                yield from piece
            else:
                near = bisect.bisect(before, before[answer] - 2 * self._size) - 1
                yield from self._cut([*system, *messages[max(starts[own], near) : answer]], messages[answer])
            done = last + 1

    def _encode(self, turns: Sequence[Message]) -> list[Encoded]:
        return [_trimmed(sequence.encoded) for sequence in self._template.sequences(turns)]

    def _fits(self, sequences: Sequence[Encoded]) -> bool:
        return all(len(sequence.ids) <= self._size for sequence in sequences)

    def _cut(self, earlier: Sequence[Message], answer: Message) -> Iterator[Encoded]:
        """For an answer that does not fit even with its own question alone. The prompt gives way, down to a quarter."""
        earlier = [message._replace(scored=False) for message in earlier] or [Message("user", "")]
        ids, scored = self._template.encode([*earlier, answer])
        response, frame = ids[scored].tolist(), self._template.frame(earlier)
        room = max(self._size - len(response), self._size // 4 + 2)
        prompt = fit(self._template, frame, room).frame.ids
        self.counts["cut_prompts"] += len(prompt) < len(frame.ids)
        self.counts["split_responses"] += len(prompt) + len(response) > self._size
        done = 0
        while done < len(response):
            written = tail(response[max(0, done - self._size) : done], self._size // 4)
            if self._for_encoder:  # As in generation, what was written joins the context.
                known = fit(self._template, frame._replace(context=tail(frame.context, room) + written), room).frame.ids
            else:
                known = prompt + written
            part = response[done : done + self._size - len(known)]
            yield answered(known, part)
            done += len(part)


def _trimmed(encoded: Encoded) -> Encoded:
    """Without what follows the last scored token."""
    end = np.flatnonzero(encoded.scored).max(initial=0) + 1
    return Encoded(encoded.ids[:end], encoded.scored[:end])
