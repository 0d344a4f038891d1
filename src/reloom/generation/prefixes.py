"""The caches of recent sequences, so that a conversation's next turn reads only what is new."""

import dataclasses
import functools
from collections.abc import Sequence

import jax
import numpy as np

from reloom.generation.settings import PREFIX_MEGABYTES
from reloom.layers.base import Weights
from reloom.layers.block import Cache

_MOST_PREFIXES = 32


@dataclasses.dataclass(frozen=True, eq=False)
class Prefix:
    tokens: np.ndarray
    cache: Cache  # Of one sequence. Nothing ever writes to it.
    capacity: int
    rewinds: bool  # Whether it also serves for any start of `tokens`.
    prompt_length: int = 0
    logits: np.ndarray | None = None  # Those that follow the prompt, so that asking again reads nothing.

    @functools.cached_property
    def nbytes(self) -> int:
        return sum(leaf.nbytes for leaf in jax.tree.leaves(self.cache))

    def shared_with(self, tokens: np.ndarray) -> int:
        """How many of the first `tokens` it spares reading."""
        most = min(len(tokens), len(self.tokens))
        common = int(np.append(tokens[:most] != self.tokens[:most], True).argmax())
        if common == len(tokens) != self.prompt_length:
            common -= 1  # The last is read again, for its logits.
        return common if self.rewinds or common == len(self.tokens) else 0


class PrefixCache:
    """Use it from one thread. The least recently used go first; the newest stays whatever its size."""

    def __init__(self, megabytes: int = PREFIX_MEGABYTES) -> None:
        self._most_bytes = megabytes * 10**6
        self._prefixes: list[Prefix] = []
        self._weights: Weights | None = None

    @property
    def is_on(self) -> bool:
        return self._most_bytes > 0

    def use_with(self, weights: Weights) -> None:
        """Forgets whatever other weights have read."""
        if weights is not self._weights:
            self._weights, self._prefixes = weights, []

    def longest(self, tokens: Sequence[int]) -> tuple[Prefix | None, int]:
        wanted = np.array(tokens)
        matches = ((prefix, prefix.shared_with(wanted)) for prefix in reversed(self._prefixes))
        return max([(None, 0), *matches], key=lambda match: match[1])

    def add(self, new: Prefix) -> None:
        def is_covered(old: Prefix) -> bool:
            return np.array_equal(old.tokens, new.tokens[: len(old.tokens)] if new.rewinds else new.tokens)

        covered = [old for old in self._prefixes if is_covered(old)]
        if covered and new.logits is None:
            new = dataclasses.replace(new, prompt_length=covered[-1].prompt_length, logits=covered[-1].logits)
        self._prefixes = [*(old for old in self._prefixes if old not in covered), new][-_MOST_PREFIXES:]
        while len(self._prefixes) > self.is_on and sum(prefix.nbytes for prefix in self._prefixes) >= self._most_bytes:
            del self._prefixes[0]
