"""Checks the body of a request, and turns it into prompts with their sampling settings."""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import AliasChoices, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from reloom.data.examples import as_messages
from reloom.errors import UserError
from reloom.generation.constraints import constrained
from reloom.generation.prompts import AnyPrompt, Chat, EncodedPrompt, TokenIds, is_answered, within_history
from reloom.generation.settings import MOST_LOGPROBS, Sampling, default_length, require_known_ids
from reloom.generation.tools import calling, shown_tools
from reloom.serving.limits import ApiError, Limits, Served
from reloom.serving.worker import Task

_SEEDS = 2**64  # The protocol's seeds may be negative, so they wrap round.
_MOST_STOPS, _LONGEST_STOP = 16, 256
_MOST_BIASES = 1024
# Options that would change the answer, with the values that leave it alone. Clients often send those.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "audio": (),
    "best_of": (1,),
    "suffix": ("",),
}
_AS_THEY_ARE = {
    *("min_tokens", "temperature", "top_k", "top_p", "min_p", "logit_bias", "ignore_eos", "echo"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty", "choices", "regex"),
}

_OneOrMany = BeforeValidator(lambda value: [value] if isinstance(value, str) else value)


@contextlib.contextmanager
def blaming(param: str) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise ApiError(400, str(error), param) from None


class JsonObject(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False, extra="allow")

    @classmethod
    def parse(cls, content: bytes) -> Self:
        try:
            return cls.model_validate_json(content)
        except ValidationError as error:
            first = error.errors(include_input=False, include_url=False)[0]
            param = ".".join(map(str, first["loc"])) or None
            raise ApiError(400, f"{param or 'The body must be a JSON object'}: {first['msg']}.", param) from None


class _StreamOptions(JsonObject):
    include_usage: bool | None = None


class _Schema(JsonObject):
    given: Annotated[dict[str, Any], Field(alias="schema")]


class _ResponseFormat(JsonObject):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _Schema | None = None

    def wanted(self) -> dict[str, Any] | None:
        if self.type != "json_schema":
            return {"type": "object"} if self.type == "json_object" else None
        if self.json_schema is None:
            raise ApiError(400, "response_format.json_schema: Field required.", "response_format.json_schema")
        return self.json_schema.given


class Body(JsonObject):
    """What both endpoints take. Null means the default, which for sampling is that of `reloom generate`."""

    model: str | None = None
    n: Annotated[int, Field(ge=1)] | None = None
    stream: bool | None = None
    stream_options: _StreamOptions | None = None
    max_tokens: int | None = None
    min_tokens: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: Annotated[dict[str, Any], Field(max_length=_MOST_BIASES)] | None = None
    ignore_eos: bool | None = None
    top_logprobs: Annotated[int, Field(ge=0, le=MOST_LOGPROBS)] | None = None
    seed: int | None = None
    response_format: _ResponseFormat | None = None
    choices: Annotated[list[str], Field(fail_fast=True)] | None = None
    regex: str | None = None
    stop: (
        Annotated[list[Annotated[str, Field(max_length=_LONGEST_STOP)]], Field(max_length=_MOST_STOPS), _OneOrMany]
        | None
    ) = None

    @classmethod
    def parse(cls, content: bytes) -> Self:
        body = super().parse(content)
        others = body.model_extra or {}
        for name, harmless in _UNSUPPORTED.items():
            if others.get(name) not in (None, *harmless):
                raise ApiError(400, f"{name} is not supported. Leave it out.", name, "unsupported_parameter")
        return body

    @property
    def choices_a_prompt(self) -> int:
        return self.n or 1

    def prompts(self, served: Served) -> Sequence[AnyPrompt]:
        raise NotImplementedError

    def tasks(self, served: Served, limits: Limits, open_prompt: Callable[[AnyPrompt], EncodedPrompt]) -> list[Task]:
        """One for each choice of the answer, in its order. A prompt's choices take consecutive seeds."""
        prompts = self.prompts(served)
        sampling = self._sampling(served, limits, prompts)
        if len(prompts) * self.choices_a_prompt > limits.max_choices:
            raise ApiError(400, f"n times the number of prompts may be at most {limits.max_choices}.", "n")
        seeds = [None if self.seed is None else (self.seed + n) % _SEEDS for n in range(self.choices_a_prompt)]
        encoded = list(map(open_prompt, prompts))
        with blaming("response_format" if sampling.json_schema is not None else [*sampling.constraints, "tools"][0]):
            encoded = [constrained(served.template, prompt, sampling) for prompt in encoded]
        if sampling.logprobs is not None:
            tokens = sum(len(prompt) * sampling.echo + sampling.max_tokens for prompt in encoded)
            if (count := tokens * len(seeds) * (sampling.logprobs + 1)) > limits.max_logprobs:
                message = f"This asks for {count:,} logprobs, and the limit is {limits.max_logprobs:,}. Ask for fewer."
                raise ApiError(400, message, "logprobs")
        return list(itertools.product(encoded, [dataclasses.replace(sampling, seed=seed) for seed in seeds]))

    def _constraints(self, served: Served) -> dict[str, Any]:
        """The settings that have other names in a request."""
        schema = self.response_format.wanted() if self.response_format else None
        return {} if schema is None else {"json_schema": schema}

    def _length(self) -> tuple[str, int | None]:
        return "max_tokens", self.max_tokens

    def _logprobs(self) -> Any:
        """A completion gives a count, and a chat gives true with `top_logprobs`. Either way works for both."""
        asked = (self.model_extra or {}).get("logprobs")
        if asked is None or isinstance(asked, bool):
            return self.top_logprobs or (0 if asked else None)
        return self.top_logprobs or asked

    def _sampling(self, served: Served, limits: Limits, prompts: Sequence[AnyPrompt]) -> Sampling:
        constraints = self._constraints(served)
        name, length = self._length()
        if length is None:
            has_end = is_answered(served.template, prompts[0]) or "json_schema" in constraints or bool(self.regex)
            length = default_length(has_end, self.min_tokens, self.ignore_eos)
        if length < 0:
            raise ApiError(400, f"{name} must be 0 or more.", name)
        length = min(length, limits.max_tokens)
        given = self.model_dump(include=_AS_THEY_ARE & type(self).model_fields.keys(), exclude_none=True)
        given |= {"stop": tuple(filter(None, self.stop or ())), "logprobs": self._logprobs()}
        sampling = dataclasses.replace(served.defaults(limits), max_tokens=length, **constraints)
        for name, value in given.items():  # One at a time, to know which to blame.
            with blaming(name):
                sampling = dataclasses.replace(sampling, **{name: value})
        if sampling.logprobs is not None and self._length()[1] is None:  # A default must not get a request refused.
            room = limits.max_logprobs // (2 * len(prompts) * self.choices_a_prompt * (sampling.logprobs + 1))
            sampling = dataclasses.replace(sampling, max_tokens=min(length, max(room, sampling.min_tokens)))
        with blaming("logit_bias"):
            require_known_ids("logit_bias", sampling.logit_bias, served.template.tokenizer.vocab_size)
        return sampling


class CompletionBody(Body):
    prompt: Any
    echo: bool | None = None

    def prompts(self, served: Served) -> Sequence[AnyPrompt]:
        given = "" if self.prompt is None else self.prompt
        prompts = [given] if isinstance(given, str) or _are_ids(given) else given
        if not (isinstance(prompts, list) and prompts and all(isinstance(p, str) or _are_ids(p) for p in prompts)):
            raise ApiError(400, "prompt must be a string, a list of token ids, or a list of those.", "prompt")
        with blaming("prompt"):
            for ids in filter(_are_ids, prompts):
                require_known_ids("prompt", ids, served.template.tokenizer.vocab_size)
        return [prompt if isinstance(prompt, str) else TokenIds(prompt) for prompt in prompts]


def _are_ids(value: Any) -> bool:
    return isinstance(value, list) and set(map(type, value)) == {int}


class _Part(JsonObject):
    type: Literal["text", "refusal"]
    text: Annotated[str, Field(validation_alias=AliasChoices("text", "refusal"))]


def _as_parts(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


class _Message(JsonObject):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: Annotated[list[_Part], Field(fail_fast=True), BeforeValidator(_as_parts)] | None = None
    refusal: str | None = None

    def turn(self) -> dict[str, Any]:
        others = self.model_extra or {}
        text = "".join(part.text for part in self.content or ()) or self.refusal or ""
        return {"reasoning_content": others.get("reasoning"), **others, "role": self.role, "content": text}


class ChatBody(Body):
    messages: Annotated[list[_Message], Field(min_length=1, fail_fast=True)]
    max_completion_tokens: int | None = None
    tools: list[dict[str, Any]] | None = None
    tool_choice: Any = None
    parallel_tool_calls: bool | None = None
    functions: list[dict[str, Any]] | None = None
    function_call: Any = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    reasoning_effort: str | None = None

    def prompts(self, served: Served) -> Sequence[AnyPrompt]:
        for number, message in enumerate(self.messages):
            if message.role != "assistant" and "content" not in message.model_fields_set:
                raise ApiError(400, f"messages.{number}.content: Field required.", f"messages.{number}.content")
        tools = shown_tools(served.template, Sampling(**self._constraints(served)))
        with blaming("messages"):
            messages = as_messages([message.turn() for message in self.messages], tools)
        variables = self._variables()
        if not self.continue_final_message:
            return [Chat(within_history(served.template, messages), variables, self.add_generation_prompt is not False)]
        *earlier, begun = messages
        if begun.role != "assistant" or not earlier or self.add_generation_prompt:
            advice = "continue_final_message needs a question, then the assistant's turn, and no add_generation_prompt."
            raise ApiError(400, advice, "continue_final_message")
        return [Chat(within_history(served.template, earlier), variables, begun=begun)]

    @property
    def is_legacy(self) -> bool:
        """Whether it is in the form that came before `tools`, whose answer has at most one `function_call`."""
        return bool(self.functions) and not self.tools

    def _constraints(self, served: Served) -> dict[str, Any]:
        given: dict[str, Any] = {
            "tools": self.tools or [{"type": "function", "function": function} for function in self.functions or ()],
            "tool_choice": self.tool_choice or self.function_call or "auto",
            "parallel_tool_calls": self.parallel_tool_calls is not False and not self.is_legacy,
        }
        with blaming("function_call" if self.function_call else "tool_choice" if self.tool_choice else "tools"):
            calling(served.template, Sampling(**given))
        return super()._constraints(served) | given

    def _variables(self) -> dict[str, Any]:
        """Some templates take an effort, and others only a switch."""
        effort = self.reasoning_effort
        thinking = {} if effort is None else {"reasoning_effort": effort, "enable_thinking": effort != "none"}
        return thinking | (self.chat_template_kwargs or {})

    def _length(self) -> tuple[str, int | None]:
        if self.max_completion_tokens is None:
            return super()._length()
        return "max_completion_tokens", self.max_completion_tokens
