"""What the server will take on. Going past a limit is an error for that request alone."""

import dataclasses

from reloom.checks import require_whole


@dataclasses.dataclass(frozen=True)
class Limits:
    slots: int = 8  # Completions decoded together.
    max_queue: int = 64  # Requests that may be open beyond `slots`.
    max_tokens: int = 1024
    max_body_bytes: int = 2**20
    max_choices: int = 32  # A request's prompts times its `n`.
    body_seconds: float = 30.0

    def __post_init__(self) -> None:
        require_whole("-slots", self.slots, least=1)
        require_whole("-max_queue", self.max_queue)
        require_whole("-max_tokens", self.max_tokens, least=1)
        require_whole("-max_body_bytes", self.max_body_bytes, least=1)
