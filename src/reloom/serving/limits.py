"""What the server offers and will take on, and its refusals in OpenAI's error shape."""

import dataclasses
import time
from typing import TYPE_CHECKING, Any

from reloom.checks import require_at_most, require_whole
from reloom.generation.settings import ANSWER_TOKENS, PREFIX_MEGABYTES, Sampling, default_length

if TYPE_CHECKING:  # `reloom --help` imports this module.
    from reloom.data.templates import Template

MOST_SLOTS = 256  # Warm-up allocates a cache for each.
_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 408: {"Connection": "close"}, 429: {"Retry-After": "1"}}


class ApiError(Exception):
    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.headers = _HEADERS.get(status, {})
        kind = _TYPES.get(status, "invalid_request_error")
        self.body: dict[str, Any] = {"error": {"message": message, "type": kind, "param": param, "code": code}}


@dataclasses.dataclass(frozen=True)
class Limits:
    slots: int = 8  # Completions decoded together.
    max_queue: int = 64  # Requests that may be open beyond `slots`.
    max_tokens: int = ANSWER_TOKENS
    max_body_bytes: int = 2**20
    max_choices: int = 32  # A request's prompts times its `n`.
    max_logprobs: int = 2**18  # In one answer, whose JSON is written while other clients wait.
    prefix_cache_mb: int = PREFIX_MEGABYTES
    body_seconds: float = 30.0

    def __post_init__(self) -> None:
        require_whole("-slots", self.slots, least=1)
        require_at_most("-slots", self.slots, MOST_SLOTS)
        require_whole("-max_queue", self.max_queue)
        require_whole("-prefix_cache_mb", self.prefix_cache_mb)
        require_whole("-max_tokens", self.max_tokens, least=1)
        require_whole("-max_body_bytes", self.max_body_bytes, least=1)


@dataclasses.dataclass(frozen=True)
class Served:
    name: str
    template: "Template"
    max_length: int

    def defaults(self, limits: Limits) -> Sampling:
        """The settings of a request that gives none."""
        length = default_length(self.template.kind == "pairs")
        return Sampling.of(self.template.sampling, max_tokens=min(length, limits.max_tokens))

    def card(self, limits: Limits) -> dict[str, Any]:
        template = self.template
        purpose = {
            "mode": "text" if template.kind == "text" else "chat",
            "system": template.system,
            "history": template.history,
            "max_length": self.max_length,
            "max_tokens_limit": limits.max_tokens,
            "defaults": dataclasses.asdict(self.defaults(limits)),
        }
        identity = {"id": self.name, "object": "model", "created": int(time.time()), "owned_by": "reloom"}
        return {**identity, "trained_on": template.kind, "reloom": purpose}
