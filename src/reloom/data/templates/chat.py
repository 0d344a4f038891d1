"""A Hugging Face chat template. It gives the ids of `apply_chat_template`, except that messages stay text."""

import dataclasses
import functools
import itertools
import json
import re
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import numpy as np

from reloom.data.examples import Conversation, Message
from reloom.data.notes import Notes
from reloom.data.templates.base import Encoded, Frame, Template, jinja_system, jinja_text, system_turns
from reloom.data.templates.sandbox import TemplateError, render
from reloom.data.tokenizer_json import ESCAPE, JsonTokenizer

_OPEN, _CLOSE = f"{ESCAPE}\ufde0", f"{ESCAPE}\ufde1"  # Escaped text holds neither.
_MARK = re.compile(f"{ESCAPE}([\ufde0\ufde1])")
_EXCHANGE = (Message("user", "Hello"), Message("assistant", "Yes", True))
_PROBE = "probe_7"
_CALL = {"id": "a1b2c3d4e", "type": "function", "function": {"name": _PROBE, "arguments": {"day": 1}}}
_TOOL = {"name": _PROBE, "description": "Tides.", "parameters": {"type": "object", "properties": {}, "required": []}}
_THOUGHT = Message("assistant", "Yes", True, json.dumps({"reasoning_content": _PROBE}))
_PROBES = {  # For each field, a conversation that holds the probe there alone.
    "tools": (
        Message("system", "", extra=json.dumps({"tools": [{"type": "function", "function": _TOOL}]})),
        *_EXCHANGE,
    ),
    "tool_calls": (_EXCHANGE[0], Message("assistant", "", True, json.dumps({"tool_calls": [_CALL]}))),
    "reasoning_content": (_EXCHANGE[0], _THOUGHT),
}

# Reloom's own, for a tokenizer that comes with none. A role's name counts only after a control token.
_WORDED = (
    "{{ bos_token }}{% for message in messages %}{{ message['role'] + ':\\n' + message['content'] + eos_token }}"
    "{% endfor %}{% if add_generation_prompt %}{{ 'assistant:\\n' }}{% endif %}"
)


@dataclasses.dataclass(frozen=True)
class ChatTemplate(Template):
    FORMAT = "jinja"
    wraps_pairs = False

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

    @functools.cached_property
    def shown_fields(self) -> frozenset[str]:
        """Found by trying. Calls and reasoning can be scored only after something that opens an answer."""
        shown = (name for name, messages in _PROBES.items() if self._shows(messages))
        return frozenset(name for name in shown if name == "tools" or self._answer_header)

    def _adapt(self, conversation: Conversation, notes: Notes) -> Iterable[Conversation]:
        for adapted in super()._adapt(conversation, notes):
            if any(message.extra for message in adapted.messages):
                messages = adapted.messages
                asked = max((index for index, message in enumerate(messages) if message.role == "user"), default=0)
                if self._drops_earlier_reasoning and any("reasoning_content" in m.fields for m in messages[:asked]):
                    notes.tally(*adapted.place, "Conversations whose earlier reasoning the chat template leaves out")
                if self._drops_text_beside_calls and any("tool_calls" in m.fields and _text(m) for m in messages):
                    notes.tally(*adapted.place, "Conversations whose text beside a call the chat template leaves out")
            yield adapted

    def encode(self, messages: Sequence[Message]) -> Encoded:
        messages = self.completed(messages)
        answers = [index for index, message in enumerate(messages) if message.scored]
        text, spans = self._located(messages, answers, False)
        if spans and not text[spans[-1][1] :].strip():  # Some templates leave the last answer open.
            text += self.tokenizer.token_name(self.ends[0])
        ids, starts, ends = self.tokenizer.encode_marked(text)
        scored = np.zeros(len(ids), bool)
        for index, (start, end) in zip(answers, spans, strict=True):
            # A token that straddles the answer's edge is part of it.
            first, last = ends.searchsorted(start, "right"), int(starts.searchsorted(end))
            if messages[index].has_tools:  # Its span ends at the last call's name, and the arguments follow.
                last = next((place for place in range(last, len(ids)) if ids[place] in self.ends), len(ids))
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
        return self._render([_turn(message, str) for message in messages], prompt=True)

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
        turns, wanted = [self._escaped(message) for message in messages], set(wanted)
        text = self._render(turns, prompt)
        for mark in (_mark_whole, _mark_trimmed, _mark_end):
            marked = self._render([_marked(t, mark) if i in wanted else t for i, t in enumerate(turns)], prompt)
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
            if start is None:  # It opens with reasoning or a call, or the template cut its start, as Qwen3's does.
                floor = spans[-1][1] if spans else 0
                found = text.rfind(self._answer_header, floor, place)
                header = self._prompt_header if text.startswith(self._prompt_header, found) else self._answer_header
                start = min(found + len(header), place) if found >= 0 else place
            spans.append((start, place))
            start = None
        return spans

    @functools.cached_property
    def _prompt_header(self) -> str:
        """What a prompt adds to ask for an answer."""
        question, prompt = (self._render([_turn(_EXCHANGE[0], str)], asks) for asks in (False, True))
        return prompt[_agreeing(question, prompt) :]

    @functools.cached_property
    def _answer_header(self) -> str:
        """What opens an answer both in a prompt and in a finished conversation."""
        prompt, earlier = self.rendered_prompt(_EXCHANGE[:1]), self.rendered_prompt((*_EXCHANGE, _EXCHANGE[0]))
        return prompt[len(prompt) - len(self._prompt_header) : _agreeing(prompt, earlier)]

    @functools.cached_property
    def _drops_earlier_reasoning(self) -> bool:
        return not self._shows((_EXCHANGE[0], _THOUGHT, *_EXCHANGE))

    @functools.cached_property
    def _drops_text_beside_calls(self) -> bool:
        question, call = _PROBES["tool_calls"]
        return not self._shows((question, call._replace(content="probe_8")), "probe_8")

    def _shows(self, messages: Sequence[Message], probe: str = _PROBE) -> bool:
        try:
            return probe in self._render([_turn(message, str) for message in messages], prompt=False)
        except TemplateError:
            return False

    def _escaped(self, message: Message) -> dict[str, Any]:
        turn = _turn(message, lambda text: self.tokenizer.escaped(text, markers=True))
        if message.role == "assistant":  # Its text may spell the template's own markers, such as <think>.
            turn["content"] = self.tokenizer.escaped(_text(message))
        return turn

    def _render(self, turns: Sequence[dict[str, Any]], prompt: bool) -> str:
        tools = turns[0].get("tools") if turns else None
        if tools:
            turns = [{"role": "system", "content": turns[0]["content"]}] * bool(turns[0]["content"]) + [*turns[1:]]
        variables = {**self.tokens, "messages": turns, "tools": tools, "documents": None}
        variables |= {"add_generation_prompt": prompt} | ({} if self.thinks else {"enable_thinking": False})
        return render(self.source, variables)


def worded_template(tokenizer: JsonTokenizer, kind: str, ends: Sequence[int] = ()) -> ChatTemplate:
    _, start, _, end = tokenizer.special
    tokens = {"bos_token": tokenizer.token_name(start), "eos_token": tokenizer.token_name(end)}
    return ChatTemplate(tokenizer, kind, source=_WORDED, tokens=tokens, ends=list(dict.fromkeys([end, *ends])))


def _agreeing(one: str, other: str) -> int:
    """The length of their common start."""
    return sum(itertools.takewhile(bool, map(str.__eq__, one, other)))


def _text(message: Message) -> str:
    return "" if "content" in message.fields else message.content


def _turn(message: Message, escaped: Callable[[str], str]) -> dict[str, Any]:
    """A message as chat templates take it."""

    def throughout(value: Any) -> Any:
        if isinstance(value, dict):
            return {escaped(key): throughout(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(throughout, value))
        return escaped(value) if isinstance(value, str) else value

    turn = {"role": message.role, "content": escaped(_text(message))}
    return turn | throughout(message.fields) if message.extra else turn


def _marked(turn: dict[str, Any], mark: Callable[[str], str]) -> dict[str, Any]:
    """A template may drop the text beside a call, or test whether there is any, so the mark goes on the call."""
    if "tool_calls" in turn:
        *earlier, last = turn["tool_calls"]
        function = last["function"] | {"name": last["function"]["name"] + _CLOSE}
        return turn | {"tool_calls": [*earlier, last | {"function": function}]}
    return turn | {"content": (_mark_end if "reasoning_content" in turn else mark)(turn["content"])}


def _mark_whole(text: str) -> str:
    return _OPEN + text + _CLOSE


def _mark_trimmed(text: str) -> str:
    blanks = len(text) - len(text.lstrip())
    return text[:blanks] + _OPEN + _mark_end(text[blanks:])


def _mark_end(text: str) -> str:
    end = len(text.rstrip())
    return text[:end] + _CLOSE + text[end:]
