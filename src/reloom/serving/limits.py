"""What the server will take on. Going past a limit is an error for that request alone."""

import dataclasses

from reloom.checks import require_whole
from reloom.generation.settings import PREFIX_MEGABYTES


@dataclasses.dataclass(frozen=True)
class Limits:
    slots: int = 8  # Completions decoded together.
    max_queue: int = 64  # Requests that may be open beyond `slots`.
    max_tokens: int = 1024
    max_body_bytes: int = 2**20
    max_choices: int = 32  # A request's prompts times its `n`.
    max_logprobs: int = 2**18  # In one answer, whose JSON is written while other clients wait.
    prefix_cache_mb: int = PREFIX_MEGABYTES
    body_seconds: float = 30.0

    def __post_init__(self) -> None:
        require_whole("-slots", self.slots, least=1)
        require_whole("-max_queue", self.max_queue)
        require_whole("-prefix_cache_mb", self.prefix_cache_mb)
        require_whole("-max_tokens", self.max_tokens, least=1)
        require_whole("-max_body_bytes", self.max_body_bytes, least=1)
