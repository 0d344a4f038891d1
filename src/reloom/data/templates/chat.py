"""A Hugging Face chat template. It gives the ids of `apply_chat_template`, except that messages stay text."""

import dataclasses
import functools
import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Self

from reloom.data.examples import Conversation, Message
from reloom.data.notes import Notes
from reloom.data.templates.base import Exchange, Frame, Template, jinja_system, system_turns
from reloom.data.templates.forms import (
    END_THINK,
    JINJA_SYSTEM_IN_QUESTION,
    THINK,
    CallForm,
    Turn,
    as_turn,
    is_thinking,
    jinja_text,
    jinja_tools,
    spell_tools,
    split_thought,
    system_in_question,
    with_thought,
)
from reloom.data.templates.sandbox import TemplateError, render, render_all
from reloom.data.tokenizer_json import ESCAPE, JsonTokenizer

_OPEN, _CLOSE = f"{ESCAPE}\ufde0", f"{ESCAPE}\ufde1"  # Escaped text holds neither.
_MARK = re.compile(f"{ESCAPE}[\ufde0\ufde1]")
_ANSWERS_AT_ONCE = 16  # In one request to the sandbox.
_QUESTION = {"role": "user", "content": "Hello"}
_NO_QUESTION = {"role": "user", "content": ""}
_PROBE = "probe_7"
_ANSWER = {"role": "assistant", "content": _PROBE}
_ARGUMENTS = {"day": 1}
_CALL = {"id": "a1b2c3d4e", "type": "function", "function": {"name": "probe_8", "arguments": _ARGUMENTS}}
_TOOL = {"name": "probe_9", "description": "Tides.", "parameters": {"type": "object", "properties": {}, "required": []}}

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
    variables: dict[str, Any] = dataclasses.field(default_factory=dict, hash=False)  # A request's own.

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

    def to_json(self) -> dict[str, Any]:
        return {name: value for name, value in super().to_json().items() if name != "variables"}

    def with_variables(self, variables: Mapping[str, Any]) -> Self:
        given = as_turn(Message("user", "", extra=json.dumps({"given": variables})), self._as_text)["given"]
        return dataclasses.replace(self, variables=given) if given else self

    def with_answer_end(self) -> "ChatTemplate":
        """Puts first among the end ids the control token that the template writes after an answer."""
        _, _, after = self._around_answer([_QUESTION])
        following = self.tokenizer.encode_marked(after.lstrip())[0][:1].tolist()
        closing = [token for token in following if not self.tokenizer.token_bytes(token)]
        return dataclasses.replace(self, ends=list(dict.fromkeys(closing + self.ends)))

    def thinking(self) -> "ChatTemplate":
        """Some templates close the reasoning in the prompt unless they are told otherwise, which would drop it."""
        if not self._render([_QUESTION], prompt=True).rstrip().endswith(END_THINK):
            return self
        switch = "{% set enable_thinking = enable_thinking | default(true) %}"
        return dataclasses.replace(self, source=switch + self.source)

    def ending_with(self, end: int) -> "ChatTemplate":
        """The same form, with `end` wherever it wrote the token that ends an answer."""
        old, new = map(self.tokenizer.token_name, (self.ends[0], end))
        tokens = {name: text.replace(old, new) for name, text in self.tokens.items()}
        ends = list(dict.fromkeys([end, *self.ends[1:]]))
        return dataclasses.replace(self, source=self.source.replace(old, new), tokens=tokens, ends=ends)

    @property
    def converses(self) -> bool:
        return self.history != 0 and (self.kind == "pairs" or self.source != _WORDED)

    @property
    def takes_tools(self) -> bool:
        return self.knows_tools or self._shows_tools

    @property
    def call_form(self) -> CallForm | None:
        return CallForm.found_in(self._call_shown(""), "probe_8", _ARGUMENTS) if self._shows_tools else CallForm()

    @property
    def reasons(self) -> bool:
        return THINK in self.source or END_THINK in self.source

    def _adapt(self, conversation: Conversation, notes: Notes) -> Iterable[Conversation]:
        beside = (m.extra and "tool_calls" in m.fields and as_turn(m)["content"] for m in conversation.messages)
        if any(beside) and self._shows_tools and _PROBE not in self._call_shown(_PROBE):
            notes.tally(*conversation.place, "Conversations whose text beside a call the chat template leaves out")
        return (conversation,)

    def jinja(self, spell: Callable[[int], str]) -> str:
        settings = {name: jinja_text(text) for name, text in self.tokens.items() if self.source == _WORDED}
        if not self.thinks:
            settings["enable_thinking"] = "enable_thinking | default(false)"
        preamble = "".join(f"{{% set {name} = {value} %}}" for name, value in settings.items())
        tools = "" if self._shows_tools else jinja_tools(self.takes_tools, results=True)
        folding = "" if self._shows_system else JINJA_SYSTEM_IN_QUESTION
        return jinja_system(self.system) + tools + folding + preamble + self.source

    def rendered_prompt(self, messages: Sequence[Message]) -> str:
        """The text that `frame` encodes, but with nothing escaped."""
        return self._render(list(map(as_turn, self.completed(messages))), prompt=True)

    def unasked(self, messages: Sequence[Message]) -> Frame:
        return self._frame(self.completed(messages), prompt=False)

    def begun(self, earlier: Sequence[Message], answer: Message) -> list[int]:
        if is_thinking(answer.content) or not answer.content.strip():  # A template would close the reasoning.
            thought = answer.fields.get("reasoning_content")
            text = f"{THINK}\n{thought}" if thought else answer.content
            is_open = self.rendered_prompt(earlier).rstrip().endswith(THINK)
            text = text.lstrip().removeprefix(THINK).lstrip() if is_open else text
            return self._ids([], [self.tokenizer.escaped(text)])[0]
        turns = (*self.completed(earlier), answer)
        return next(self._exchanges(turns, [len(turns) - 1])).response[:-1]

    def _frame(self, messages: Sequence[Message], prompt: bool = True) -> Frame:
        turns = list(map(self._escaped, messages))
        text = self._render(turns, prompt)
        ids, starts, ends = self.tokenizer.encode_marked(text)
        opens, closes = self._context_in(text, turns, min(system_turns(messages), len(messages) - 1), prompt)
        start = int(ends.searchsorted(opens, "right"))
        end = max(start, int(starts.searchsorted(closes)))
        return Frame(ids[:start].tolist(), ids[start:end].tolist(), ids[end:].tolist())

    def _context_in(self, text: str, turns: Sequence[Turn], first: int, prompt: bool) -> tuple[int, int]:
        """Where the turns from `first` on lie in `text`, which guides the cutting of a prompt that is too long.

        They are rendered again with marks. Those can change what a template does, so two placings are tried.
        """
        wanted = {first, len(turns) - 1}
        for mark in (_mark_whole, _mark_trimmed):
            again = [turn | {"content": mark(turn["content"])} if i in wanted else turn for i, turn in enumerate(turns)]
            parts = _MARK.split(self._render(again, prompt))
            if "".join(parts) == text and len(parts) == 2 * len(wanted) + 1:
                return len(parts[0]), len(text) - len(parts[-1])
        return 0, len(text)

    def _exchanges(self, messages: Sequence[Message], answers: Sequence[int]) -> Iterator[Exchange]:
        turns = list(map(self._escaped, messages[: answers[-1] + 1]))
        for start in range(0, len(answers), _ANSWERS_AT_ONCE):
            places = answers[start : start + _ANSWERS_AT_ONCE]
            wholes = [[*(turns[:index] or [_NO_QUESTION]), turns[index]] for index in places]
            texts = self._render_all([case for whole in wholes for case in ((whole[:-1], True), (whole, False))])
            responses, space = map(self._response, wholes, texts[::2], texts[1::2]), self._space_after(texts[0])
            ids = self._ids(texts[::2], (space + text.removeprefix(space) for text in responses))
            for prompt, written in zip(ids[: len(wholes)], ids[len(wholes) :], strict=True):
                end = next((place for place, token in enumerate(written) if token in self.ends), len(written))
                ending = written[end:] or self.ends[:1]  # Some templates leave the last answer open.
                yield Exchange(prompt, written[:end] + ending[:1], ending[1:])

    def _response(self, conversation: Sequence[Turn], prompt: str, whole: str) -> str:
        """What follows `prompt`: the rest of the `whole` text, unless that departs from it or lacks the reasoning."""
        *turns, answer = conversation
        thought, bare = split_thought(answer)
        if whole.startswith(prompt) and (not thought or self._holds(whole[len(prompt) :], thought, turns, bare)):
            return whole[len(prompt) :]
        if bare != answer:
            whole = self._render([*turns, bare], prompt=False)
        shared = sum(itertools.takewhile(bool, map(str.__eq__, whole, self._around_answer(turns)[0])))
        text = whole[shared:]
        if prompt.rstrip().endswith(THINK):
            return f"{thought}\n{END_THINK}\n\n{text}"
        if prompt.rstrip().endswith(END_THINK):
            return text
        is_spaced = whole[:shared].endswith(" ") and not prompt[-1].isspace()  # Mistral's first word is.
        return " " * is_spaced + with_thought(thought, text)

    def _space_after(self, prompt: str) -> str:
        """Phi-3's tokenizer adds one after each control token, so its model begins every answer with one."""
        if not self.tokenizer.adds_space:
            return ""
        alone, followed = self.tokenizer.encode_alike([prompt, prompt + "a"], self.ends[0])
        return " " * (self.tokenizer.decode(followed[len(alone) :]) == " a")

    def _holds(self, response: str, thought: str, turns: Sequence[Turn], bare: Turn) -> bool:
        """Whether a response shows the reasoning, and not only an answer that happens to repeat it."""
        return thought in response and not self._render([*turns, bare], prompt=False).endswith(response)

    def _around_answer(self, turns: Sequence[Turn]) -> tuple[str, str, str]:
        parts = self._render([*turns, _ANSWER], prompt=False).rpartition(_PROBE)
        if not parts[1]:
            raise TemplateError("it drops or rewrites an answer")
        return parts

    def _ids(self, prompts: Sequence[str], responses: Iterable[str]) -> list[list[int]]:
        """Those of the prompts, and then of texts that follow one. No space is added before such a text."""
        anchor = "\0" * self.tokenizer.adds_space
        texts = [anchor, *prompts, *(anchor + text for text in responses)]
        added, *ids = self.tokenizer.encode_alike(texts, self.ends[0])
        return ids[: len(prompts)] + [response[len(added) :] for response in ids[len(prompts) :]]

    @property
    def _shows_tools(self) -> bool:
        """Whether it has its own form for both tools and calls."""
        return all(name in self._call_shown("") for name in ("probe_8", "probe_9"))

    @property
    def _shows_system(self) -> bool:
        return _shows_system(self.source, tuple(self.tokens.items()))

    def _call_shown(self, beside: str) -> str:
        return _call_shown(self.source, tuple(self.tokens.items()), beside)

    def _as_text(self, text: str) -> str:
        return self.tokenizer.escaped(text, markers=True)

    def _escaped(self, message: Message) -> Turn:
        if message.role != "assistant":
            return as_turn(message, self._as_text)
        # Its text may spell the template's own markers, such as <think>.
        return as_turn(message, self._as_text) | {"content": self.tokenizer.escaped(as_turn(message)["content"])}

    def _render(self, turns: Sequence[Turn], prompt: bool) -> str:
        return self._render_all([(turns, prompt)])[0]

    def _render_all(self, cases: Sequence[tuple[Sequence[Turn], bool]]) -> list[str]:
        """Each case is some turns, and whether they ask for an answer."""
        texts = render_all(self.source, [self._variables_for(*case) for case in cases])
        if not all(texts):
            raise TemplateError("it writes nothing")
        if self.variables.get("enable_thinking") is not False:
            return texts
        return [  # Some templates have no switch for thinking, and always open it.
            text + f"\n{END_THINK}\n\n" * (prompt and text.rstrip().endswith(THINK))
            for text, (_, prompt) in zip(texts, cases, strict=True)
        ]

    def _variables_for(self, turns: Sequence[Turn], prompt: bool) -> dict[str, Any]:
        if any(len(turn) > 2 or turn["role"] == "tool" for turn in turns) and not self._shows_tools:
            turns = spell_tools(turns, results=True)
        if tools := turns[0].get("tools"):
            turns = [{"role": "system", "content": turns[0]["content"]}] * bool(turns[0]["content"]) + [*turns[1:]]
        if turns[0]["role"] == "system" and not self._shows_system:
            turns = system_in_question(turns)
        variables = {"documents": None} | ({} if self.thinks else {"enable_thinking": False}) | self.variables
        return variables | self.tokens | {"messages": turns, "tools": tools, "add_generation_prompt": prompt}


def worded_template(tokenizer: JsonTokenizer, kind: str, ends: Sequence[int] = ()) -> ChatTemplate:
    _, start, _, end = tokenizer.special
    tokens = {"bos_token": tokenizer.token_name(start), "eos_token": tokenizer.token_name(end)}
    return ChatTemplate(tokenizer, kind, source=_WORDED, tokens=tokens, ends=list(dict.fromkeys([end, *ends])))


@functools.lru_cache(maxsize=16)
def _call_shown(source: str, tokens: tuple[tuple[str, str], ...], beside: str) -> str:
    """What a template makes of one tool, and a call with this text beside it."""
    messages = [_QUESTION, {"role": "assistant", "content": beside, "tool_calls": [_CALL]}]
    variables = {"messages": messages, "tools": [{"type": "function", "function": _TOOL}], "documents": None}
    try:
        return render(source, dict(tokens) | variables | {"add_generation_prompt": False})
    except TemplateError:
        return ""


@functools.lru_cache(maxsize=16)
def _shows_system(source: str, tokens: tuple[tuple[str, str], ...]) -> bool:
    """Gemma 2's template refuses a system turn, and some pass over one in silence."""
    variables = {"messages": [{"role": "system", "content": _PROBE}, _QUESTION], "tools": None, "documents": None}
    try:
        return _PROBE in render(source, dict(tokens) | variables | {"add_generation_prompt": True})
    except TemplateError:
        return False


def _mark_whole(text: str) -> str:
    return _OPEN + text + _CLOSE


def _mark_trimmed(text: str) -> str:
    start, end = len(text) - len(text.lstrip()), len(text.rstrip())
    return text[:start] + _mark_whole(text[start:end]) + text[max(start, end) :]
