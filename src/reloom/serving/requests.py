"""Checks the body of a request, and turns it into prompts with their sampling settings."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from reloom.data.examples import Prompt, as_messages
from reloom.errors import UserError
from reloom.generation.history import within_history
from reloom.generation.settings import Sampling
from reloom.serving.errors import ApiError
from reloom.serving.limits import Limits
from reloom.serving.served import Served

_SEEDS = 2**64  # The protocol's seeds may be negative, so they wrap round.
_MOST_STOPS, _LONGEST_STOP = 16, 256
# Options that would change the answer, with the values that leave it alone. Clients often send those.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "audio": (),
    "best_of": (1,),
    "frequency_penalty": (0,),
    "functions": ([],),
    "logit_bias": ({},),
    "logprobs": (False,),
    "presence_penalty": (0,),
    "response_format": ({"type": "text"},),
    "suffix": ("",),
    "tools": ([],),
    "top_logprobs": (0,),
}

_OneOrMany = BeforeValidator(lambda value: [value] if isinstance(value, str) else value)


class _Object(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False, extra="allow")


class _StreamOptions(_Object):
    include_usage: bool | None = None


class Body(_Object):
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
    repetition_penalty: float | None = None
    seed: int | None = None
    stop: (
        Annotated[list[Annotated[str, Field(max_length=_LONGEST_STOP)]], Field(max_length=_MOST_STOPS), _OneOrMany]
        | None
    ) = None

    @classmethod
    def parse(cls, content: bytes) -> Self:
        try:
            body = cls.model_validate_json(content)
        except ValidationError as error:
            first = error.errors(include_input=False, include_url=False)[0]
            param = ".".join(map(str, first["loc"])) or None
            raise ApiError(400, f"{param or 'The body must be a JSON object'}: {first['msg']}.", param) from None
        for name, harmless in _UNSUPPORTED.items():
            if (body.model_extra or {}).get(name) not in (None, *harmless):
                raise ApiError(400, f"{name} is not supported. Leave it out.", name, "unsupported_parameter")
        return body

    @property
    def choices_a_prompt(self) -> int:
        return self.n or 1

    def prompts(self, served: Served) -> Sequence[Prompt]:
        raise NotImplementedError

    def tasks(self, served: Served, limits: Limits) -> list[tuple[Prompt, Sampling]]:
        """One for each choice of the answer, in its order. A prompt's choices take consecutive seeds."""
        prompts, sampling = self.prompts(served), self._sampling(served, limits)
        if len(prompts) * self.choices_a_prompt > limits.max_choices:
            raise ApiError(400, f"n times the number of prompts may be at most {limits.max_choices}.", "n")
        seeds = [None if self.seed is None else (self.seed + n) % _SEEDS for n in range(self.choices_a_prompt)]
        return list(itertools.product(prompts, [dataclasses.replace(sampling, seed=seed) for seed in seeds]))

    def _length(self) -> tuple[str, int | None]:
        return "max_tokens", self.max_tokens

    def _sampling(self, served: Served, limits: Limits) -> Sampling:
        name, length = self._length()
        if length is None:
            length = min(max(Sampling().max_tokens, self.min_tokens or 0), limits.max_tokens)
        if not 1 <= length <= limits.max_tokens:
            raise ApiError(400, f"{name} must be from 1 to {limits.max_tokens}, this server's limit.", name)
        names = {"min_tokens", "temperature", "top_k", "top_p", "repetition_penalty"}
        given = self.model_dump(include=names, exclude_none=True)
        given["stop"] = tuple(filter(None, self.stop or ()))
        sampling = dataclasses.replace(served.defaults(limits), max_tokens=length)
        for name, value in given.items():  # One at a time, to know which to blame.
            try:
                sampling = dataclasses.replace(sampling, **{name: value})
            except UserError as error:
                raise ApiError(400, str(error), name) from None
        return sampling


class CompletionBody(Body):
    prompt: Annotated[list[str], Field(min_length=1, fail_fast=True), _OneOrMany] | None
    echo: bool | None = None

    def prompts(self, served: Served) -> Sequence[Prompt]:
        return self.prompt or [""]


class _TextPart(_Object):
    type: Literal["text"]
    text: str


def _as_parts(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


class _Message(_Object):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[list[_TextPart], Field(fail_fast=True), BeforeValidator(_as_parts)] | None


class ChatBody(Body):
    messages: Annotated[list[_Message], Field(min_length=1, fail_fast=True)]
    max_completion_tokens: int | None = None

    def prompts(self, served: Served) -> Sequence[Prompt]:
        turns = [{"role": m.role, "content": "".join(part.text for part in m.content or ())} for m in self.messages]
        return [within_history(served.template, as_messages(turns))]

    def _length(self) -> tuple[str, int | None]:
        if self.max_completion_tokens is None:
            return super()._length()
        return "max_completion_tokens", self.max_completion_tokens
