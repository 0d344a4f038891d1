"""What every template offers. The ids before each scored answer are those of `frame` for the turns before it."""

import abc
import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from reloom.data.examples import Conversation, Document, Example, Message, Prompt
from reloom.data.notes import Notes
from reloom.data.templates.forms import CallForm, answer_text, jinja_text
from reloom.data.tokenizer import Tokenizer

_STRETCH = 8  # Answers. A long conversation is framed so many at a time, which keeps its cost linear.
_OPTIONAL = ("choices", "calibration", "columns")  # Stored only if they are set.
_FORGETTING = (
    "{% set kept = namespace(first=-1, start=-1) %}{% for message in messages %}"
    "{% if kept.first < 0 %}{% if message['role'] != 'system' %}"
    "{% set kept.first = loop.index0 %}{% set kept.start = loop.index0 %}{% endif %}"
    "{% elif kept.start < (messages | length) - 1 - HISTORY and (ANYWHERE or message['role'] == 'user') %}"
    "{% set kept.start = loop.index0 %}{% endif %}{% endfor %}"
    "{% if kept.start > kept.first %}{% set messages = messages[:kept.first] + messages[kept.start:] %}{% endif %}"
)


class Frame(NamedTuple):
    """A prompt's ids. One that is too long loses the start of its context."""

    prefix: list[int]  # The system turn, and what opens the next.
    context: list[int]
    suffix: list[int]  # What asks for an answer. It is empty if the context is to be continued.

    @property
    def ids(self) -> list[int]:
        return self.prefix + self.context + self.suffix

    @property
    def framing(self) -> int:
        return len(self.prefix) + len(self.suffix)


class Encoded(NamedTuple):
    ids: np.ndarray
    scored: np.ndarray  # For each id, whether the loss covers it.


class Exchange(NamedTuple):
    prompt: list[int]
    response: list[int]  # What a model is to write.
    closing: list[int]  # Any that the template writes after that.


class Framed(NamedTuple):
    """One sequence, and the turns that it holds. Only the answers that it scores are marked so."""

    messages: tuple[Message, ...]
    encoded: Encoded


@dataclasses.dataclass(frozen=True)
class Template(abc.ABC):
    """Every field but the tokenizer is plain JSON."""

    FORMAT: ClassVar[str]
    has_roles: ClassVar[bool] = True
    wraps_pairs: ClassVar[bool] = True  # Whether `wrap` gives the frame of a lone question.

    tokenizer: Tokenizer
    kind: str = "pairs"  # With 'pairs' a bare prompt is answered, and with 'text' it is continued.
    system: str | None = None  # The system turn of conversations that have none.
    # What the model was trained for. These change no id.
    history: int | None = None  # The most turns that are shown before a question. None is all that fit.
    knows_tools: bool = False  # Whether it has trained on a list of tools.
    sampling: dict[str, float] = dataclasses.field(default_factory=dict, hash=False)  # Its source's own settings.
    choices: tuple[str, ...] = ()  # Its labels, if its answers are a short list.
    calibration: tuple[float, ...] = ()  # The slope and intercept that turn an answer's log odds into a confidence.
    columns: str | None = None  # Those that held its contexts, as -columns names them.

    def __post_init__(self) -> None:
        if self.kind not in ("pairs", "text") or not isinstance(self.system, str | None):
            raise ValueError("its kind must be 'pairs' or 'text', and its system turn must be text")
        if self.history is not None and not (type(self.history) is int and self.history >= 0):
            raise ValueError("its history must be a number of turns")
        if not isinstance(self.sampling, dict):
            raise ValueError("its sampling settings must be an object")
        for name, kind in (("choices", str), ("calibration", float)):
            values = getattr(self, name)
            if not isinstance(values, list | tuple) or not all(isinstance(value, kind) for value in values):
                raise ValueError(f"its {name} must be a list of {kind.__name__}")
            object.__setattr__(self, name, tuple(values))
        if len(self.calibration) not in (0, 2) or not isinstance(self.columns, str | None):
            raise ValueError("its calibration must be two numbers, and its columns must be text")

    def to_json(self) -> dict[str, Any]:
        fields = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)[1:]}
        return {"format": self.FORMAT} | {name: x for name, x in fields.items() if x or name not in _OPTIONAL}

    @property
    def end_ids(self) -> tuple[int, ...]:
        """Any of these ends what a model writes. The first is the one that ends an answer in training."""
        return (self.tokenizer.special.end,)

    def with_system(self, system: str | None) -> Self:
        """None keeps the present system turn, and an empty text removes it."""
        return self if system is None else dataclasses.replace(self, system=system if system.strip() else None)

    def with_kind(self, kind: str) -> Self:
        return self if kind == self.kind else dataclasses.replace(self, kind=kind)

    def with_history(self, history: int | None) -> Self:
        return self if history == self.history else dataclasses.replace(self, history=history)

    def with_choices(self, choices: Sequence[str]) -> Self:
        """A model with choices is greedy, also in exports that cannot hold the list. It is yet to be calibrated."""
        sampling = {"temperature": 0.0} if choices else {} if self.choices else self.sampling
        return dataclasses.replace(self, choices=tuple(choices), calibration=(), sampling=sampling)

    def completed(self, messages: Sequence[Message]) -> tuple[Message, ...]:
        if self.system is None:
            return tuple(messages)
        if not messages or messages[0].role != "system":
            return (Message("system", self.system), *messages)
        first, *rest = messages  # One with no text may be there only to carry the tools.
        return (first._replace(content=self.system) if first.extra and not first.content else first, *rest)

    def with_variables(self, variables: Mapping[str, Any]) -> Self:
        """For one request. Only a chat template reads any."""
        return self

    @property
    def converses(self) -> bool:
        """Whether its model can follow a conversation of several turns."""
        return self.history != 0 and (self.kind == "pairs" or self.has_roles)

    @property
    def takes_tools(self) -> bool:
        """A list of tools would only confuse a model that has never seen one."""
        return self.knows_tools

    @property
    def call_form(self) -> CallForm | None:
        """None if it is one that Reloom cannot parse."""
        return CallForm()

    @property
    def reasons(self) -> bool:
        """Whether it has a place of its own for reasoning."""
        return False

    def adapt(self, example: Example, notes: Notes) -> Iterable[Example]:
        """What is encoded for an example that a reader gave. It is a pair only if `wrap` is all that it needs."""
        if isinstance(example, Document) or (example.is_pair and self.wraps_pairs and self.system is None):
            return (example,)
        return self._adapt(Conversation.of(self.completed(example.messages), example.place), notes)

    def _adapt(self, conversation: Conversation, notes: Notes) -> Iterable[Conversation]:
        return (conversation,)

    def as_asked(self, messages: Sequence[Message]) -> tuple[Message, ...]:
        """The prompt that gives these adapted turns."""
        return tuple(messages)

    def follows_turns(self, conversations: Iterable[Conversation]) -> Iterable[bool]:
        """For each answer of some adapted conversations, whether other turns precede its question."""
        for conversation in conversations:
            turns = conversation.messages[system_turns(conversation.messages) :]
            yield from (index > 1 for index, turn in enumerate(turns) if turn.scored)

    def wrap(self, context: list[int], is_answered: bool) -> Frame:
        """Frames ids that are to be answered, with one token on each side, or else continued."""
        _, start, sep, _ = self.tokenizer.special
        if is_answered:
            return Frame([start], context, [sep])
        return Frame([start] * (self.tokenizer.starts_text_prompts or not context), context, [])

    def frame(self, prompt: Prompt) -> Frame:
        """What precedes the first token to predict."""
        if not isinstance(prompt, str):
            return self._frame(self.completed(prompt))
        if self.kind == "text":
            return self.wrap(self.tokenizer.encode(prompt), is_answered=False)
        return self._frame(self.completed([Message("user", prompt)]))

    def unasked(self, messages: Sequence[Message]) -> Frame:
        """The turns, without what asks for an answer."""
        return self._frame(self.completed(messages))._replace(suffix=[])

    def begun(self, earlier: Sequence[Message], answer: Message) -> list[int]:
        """The ids with which a model would have written the start of an answer."""
        return self.tokenizer.encode(answer_text(answer))

    def prompt_text(self, prompt: Prompt) -> str:
        return prompt if isinstance(prompt, str) else self.spelt(self.frame(prompt).ids)

    def spelt(self, ids: Iterable[int]) -> str:
        """The text of `ids`, with the names of control tokens written out."""
        tokenizer = self.tokenizer
        pieces = (tokenizer.token_bytes(token) or tokenizer.token_name(token).encode() for token in ids)
        return b"".join(pieces).decode(errors="replace")

    def spans(self, encoded: Encoded) -> list[tuple[str, bool]]:
        """The stretches of text that are scored and not, in order."""
        runs = itertools.groupby(zip(encoded.ids.tolist(), encoded.scored.tolist(), strict=True), lambda pair: pair[1])
        return [(self.spelt(token for token, _ in run), scored) for scored, run in runs]

    def sequences(self, messages: Sequence[Message]) -> list[Framed]:
        """A conversation as it trains. Answers share a sequence for as long as each prompt extends the last."""
        messages = self.completed(messages)
        return self._chained(messages, _STRETCH) or self._chained(messages, len(messages))

    def encode(self, messages: Sequence[Message]) -> Encoded:
        """Its sequences, end to end."""
        return Encoded(*map(np.concatenate, zip(*(part.encoded for part in self.sequences(messages)), strict=True)))

    def _chained(self, messages: tuple[Message, ...], stretch: int) -> list[Framed]:
        """Skips the turns of all but the last `stretch` answers to find what a prompt adds. Empty if that misleads."""
        answers = [index for index, message in enumerate(messages) if message.scored]
        opening, chains = messages[: answers[0]], list[_Chain]()
        for first in range(0, max(len(answers) - 1, 1), stretch):
            places = answers[first : first + stretch + 1]  # It opens with the last answer of the stretch before.
            skipped = places[0] - len(opening)
            turns = (*opening, *messages[places[0] : places[-1] + 1])
            last = None  # The previous prompt and answer, without the skipped turns.
            for index, exchange in zip(places, self._exchanges(turns, [i - skipped for i in places]), strict=True):
                if last is not None and exchange.prompt[: len(last)] == last:
                    chains[-1].add(index, exchange._replace(prompt=exchange.prompt[len(last) :]))
                    chains[-1].is_exact = not skipped
                elif last is not None or not chains:
                    chains.append(_Chain())
                    chains[-1].add(index, next(self._exchanges(messages, [index])) if skipped else exchange)
                last = exchange.prompt + exchange.response
        for chain in (chain for chain in chains if not chain.is_exact):
            prompt, response, _ = next(self._exchanges(messages, chain.answers[-1:]))
            if prompt + response != chain.ids:
                return []
        return [chain.framed(messages) for chain in chains]

    def _exchanges(self, messages: Sequence[Message], answers: Sequence[int]) -> Iterator[Exchange]:
        """For the answer at each of these places, as if it were the last turn."""
        for index in answers:
            response = [*self.begun(messages[:index], messages[index]), self.end_ids[0]]
            yield Exchange(self.with_kind("pairs").frame(messages[:index]).ids, response, [])

    @abc.abstractmethod
    def jinja(self, spell: Callable[[int], str]) -> str:
        """This template as a Hugging Face chat template. `spell` gives the spelling of a control id."""

    @abc.abstractmethod
    def _frame(self, messages: Sequence[Message]) -> Frame: ...


class _Chain:
    """A sequence that grows by a prompt and an answer at a time."""

    def __init__(self) -> None:
        self.answers, self.ids, self.is_exact = list[int](), list[int](), True
        self._scored, self._closing = list[bool](), list[int]()

    def add(self, index: int, exchange: Exchange) -> None:
        prompt, response, self._closing = exchange
        self.answers.append(index)
        self.ids += prompt + response
        self._scored += [False] * len(prompt) + [True] * len(response)

    def framed(self, messages: tuple[Message, ...]) -> Framed:
        first, last = self.answers[0], self.answers[-1]
        turns = (*(message._replace(scored=False) for message in messages[:first]), *messages[first : last + 1])
        scored = self._scored + [False] * len(self._closing)
        return Framed(turns, Encoded(np.array(self.ids + self._closing, np.int32), np.array(scored)))


def answered(prompt: list[int], response: list[int]) -> Encoded:
    ids = np.array(prompt + response, np.int32)
    return Encoded(ids, np.arange(len(ids)) >= len(prompt))


def system_turns(messages: Sequence[Message]) -> int:
    """How many system turns open a conversation."""
    return next((index for index, message in enumerate(messages) if message.role != "system"), len(messages))


def tail(tokens: list[int], count: int) -> list[int]:
    return tokens[-count:] if count > 0 else []


def jinja_system(system: str | None) -> str:
    """Jinja that does what `Template.completed` does."""
    if system is None:
        return ""
    return (
        "{% if messages[0]['role'] != 'system' %}"
        f"{{% set messages = [{{'role': 'system', 'content': {jinja_text(system)}}}] + messages %}}"
        "{% endif %}"
    )


def jinja_history(template: Template) -> str:
    """Jinja that leaves out the turns that the server does."""
    if template.history is None:
        return ""
    anywhere = "false" if template.has_roles else "true"
    return _FORGETTING.replace("HISTORY", str(template.history)).replace("ANYWHERE", anywhere)
