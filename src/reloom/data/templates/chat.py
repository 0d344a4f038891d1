"""A Hugging Face chat template. It gives the ids of `apply_chat_template`, except that messages stay text."""

import dataclasses
import functools
import itertools
import re
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from reloom.data.examples import Message
from reloom.data.templates.base import Encoded, Frame, Template, jinja_system, jinja_text, system_turns
from reloom.data.templates.sandbox import TemplateError, render
from reloom.data.tokenizer_json import ESCAPE, JsonTokenizer

_OPEN, _CLOSE = f"{ESCAPE}\ufde0", f"{ESCAPE}\ufde1"  # Escaped text holds neither.
_MARK = re.compile(f"{ESCAPE}([\ufde0\ufde1])")
_EXCHANGE = (Message("user", "Hello"), Message("assistant", "Yes", True))

# Reloom's own, for a tokenizer that comes with none. A role's name counts only after a control token.
_WORDED = (
    "{{ bos_token }}{% for message in messages %}{{ message['role'] + ':\\n' + message['content'] + eos_token }}"
    "{% endfor %}{% if add_generation_prompt %}{{ 'assistant:\\n' }}{% endif %}"
)


@dataclasses.dataclass(frozen=True)
class ChatTemplate(Template):
    FORMAT = "jinja"

    tokenizer: JsonTokenizer
    source: str = ""
    tokens: dict[str, str] = dataclasses.field(default_factory=dict, hash=False)  # `bos_token` and its kin.
    ends: list[int] = dataclasses.field(default_factory=list, hash=False)
    thinks: bool = True  # False sets `enable_thinking` to false, for a model tuned on answers that show no reasoning.

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.tokenizer, JsonTokenizer) or not isinstance(self.source, str):
            raise ValueError("a chat template is text, and needs a tokenizer.json")
        if not isinstance(self.tokens, dict) or not all(isinstance(text, str) for text in self.tokens.values()):
            raise ValueError("its special tokens are not text")
        if not self.ends or not all(type(end) is int and 0 <= end < self.tokenizer.vocab_size for end in self.ends):
            raise ValueError("its end ids are not in the vocabulary")

    @property
    def end_ids(self) -> tuple[int, ...]:
        return tuple(self.ends)

    def with_answer_end(self) -> "ChatTemplate":
        """Puts first among the end ids the control token that the template writes after an answer."""
        text, [(_, end)] = self._located(_EXCHANGE, [1], prompt=False)
        following = self.tokenizer.encode_marked(text[end:].lstrip())[0][:1].tolist()
        closing = [token for token in following if not self.tokenizer.token_bytes(token)]
        return dataclasses.replace(self, ends=list(dict.fromkeys(closing + self.ends)))

    def encode(self, messages: Sequence[Message]) -> Encoded:
        messages = self.completed(messages)
        text, spans = self._located(messages, [i for i, message in enumerate(messages) if message.scored], False)
        if spans and not text[spans[-1][1] :].strip():  # Some templates leave the last answer open.
            text += self.tokenizer.token_name(self.ends[0])
        ids, starts, ends = self.tokenizer.encode_marked(text)
        scored = np.zeros(len(ids), bool)
        for start, end in spans:  # A token that straddles the answer's edge is part of it.
            first, last = ends.searchsorted(start, "right"), int(starts.searchsorted(end))
            scored[first : self._through_end(ids, last)] = True
        scored[:1] = False  # Nothing precedes it.
        return Encoded(ids, scored)

    def jinja(self, spell: Callable[[int], str]) -> str:
        settings = {name: jinja_text(text) for name, text in self.tokens.items() if self.source == _WORDED}
        if not self.thinks:
            settings["enable_thinking"] = "enable_thinking | default(false)"
        preamble = "".join(f"{{% set {name} = {value} %}}" for name, value in settings.items())
        return jinja_system(self.system) + preamble + self.source

    def rendered_prompt(self, messages: Sequence[Message]) -> str:
        """The text that `frame` encodes, but with nothing escaped."""
        messages = self.completed(messages)
        return self._render(messages, [message.content for message in messages], prompt=True)

    def _frame(self, messages: Sequence[Message]) -> Frame:
        first = min(system_turns(messages), len(messages) - 1)
        text, spans = self._located(messages, {first, len(messages) - 1}, prompt=True)
        ids, starts, ends = self.tokenizer.encode_marked(text)
        if not len(ids):
            raise TemplateError("it writes nothing")
        start = int(ends.searchsorted(spans[0][0], "right"))
        end = max(start, int(starts.searchsorted(spans[-1][1])))
        return Frame(ids[:start].tolist(), ids[start:end].tolist(), ids[end:].tolist())

    def _through_end(self, ids: np.ndarray, index: int) -> int:
        """The place after the end token that follows, with at most blanks before it, else `index`."""
        for place in range(index, len(ids)):
            if ids[place] in self.ends:
                return place + 1
            if not self.tokenizer.token_bytes(ids[place]).isspace():
                break
        return index

    def _located(
        self, messages: Sequence[Message], wanted: Collection[int], prompt: bool
    ) -> tuple[str, list[tuple[int, int]]]:
        """The rendered text, and where in it each wanted message lies.

        The messages are rendered again with marks round them. This needs no shorter chat to be a prefix of a longer
        one. Marks can change what a template does, such as trimming, so several placings are tried.
        """
        texts = [self.tokenizer.escaped(message.content, message.role != "assistant") for message in messages]
        text, wanted = self._render(messages, texts, prompt), set(wanted)
        for mark in (_mark_whole, _mark_trimmed, _mark_end):
            marked = self._render(messages, [mark(t) if i in wanted else t for i, t in enumerate(texts)], prompt)
            if _MARK.sub("", marked) == text and marked.count(_CLOSE) == len(wanted):
                return text, self._spans(marked, text)
        if prompt:  # The places only guide the cutting of a prompt that is too long.
            return text, [(0, len(text))]
        raise TemplateError("it drops, repeats or rewrites an answer")

    def _spans(self, marked: str, text: str) -> list[tuple[int, int]]:
        spans: list[tuple[int, int]] = []
        start = None
        for count, match in enumerate(_MARK.finditer(marked)):
            place = match.start() - count * len(_OPEN)
            if match[0] == _OPEN:
                start = place
                continue
            if start is None:  # The template cut the answer's start, as Qwen3's cuts earlier reasoning.
                floor = spans[-1][1] if spans else 0
                found = text.rfind(self._answer_header, floor, place)
                start = found + len(self._answer_header) if found >= 0 else place
            spans.append((start, place))
            start = None
        return spans

    @functools.cached_property
    def _answer_header(self) -> str:
        """What opens an answer both in a prompt and in a finished conversation."""
        texts = [message.content for message in _EXCHANGE]
        question, prompt = (self._render(_EXCHANGE[:1], texts[:1], asks) for asks in (False, True))
        earlier = self._render((*_EXCHANGE, _EXCHANGE[0]), [*texts, texts[0]], True)
        return prompt[_agreeing(question, prompt) : _agreeing(prompt, earlier)]

    def _render(self, messages: Sequence[Message], texts: Sequence[str], prompt: bool) -> str:
        variables: dict[str, Any] = {**self.tokens, "tools": None, "documents": None, "add_generation_prompt": prompt}
        variables["messages"] = [{"role": m.role, "content": text} for m, text in zip(messages, texts, strict=True)]
        return render(self.source, variables if self.thinks else {**variables, "enable_thinking": False})


def worded_template(tokenizer: JsonTokenizer, kind: str, ends: Sequence[int] = ()) -> ChatTemplate:
    _, start, _, end = tokenizer.special
    tokens = {"bos_token": tokenizer.token_name(start), "eos_token": tokenizer.token_name(end)}
    return ChatTemplate(tokenizer, kind, source=_WORDED, tokens=tokens, ends=list(dict.fromkeys([end, *ends])))


def _agreeing(one: str, other: str) -> int:
    """The length of their common start."""
    return sum(itertools.takewhile(bool, map(str.__eq__, one, other)))


def _mark_whole(text: str) -> str:
    return _OPEN + text + _CLOSE


def _mark_trimmed(text: str) -> str:
    blanks = len(text) - len(text.lstrip())
    return text[:blanks] + _OPEN + _mark_end(text[blanks:])


def _mark_end(text: str) -> str:
    end = len(text.rstrip())
    return text[:end] + _CLOSE + text[end:]
