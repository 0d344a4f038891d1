"""Several sources, each with its share of the sequences. Any sequence of the mixture can be made directly."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Sequence
from fractions import Fraction

import numpy as np

from reloom.data.cache import TokenCache
from reloom.data.entries import digest
from reloom.data.sequences import Batch, Sequences, mix


class MixedCache:
    """The token caches of a mixture's sources, with the totals that a single cache has."""

    def __init__(self, caches: dict[str, TokenCache], weights: Sequence[float | Fraction]) -> None:
        self.caches = caches
        exact = [Fraction(str(weight)) for weight in weights]  # So that 0.3 and 0.7 are the same mixture as 30 and 70.
        self.shares = [weight / sum(exact) for weight in exact]
        parts = list(caches.values())
        self.n_answers = sum(cache.n_answers for cache in parts)
        self.n_tokens = sum(cache.n_tokens for cache in parts)
        self.n_unknown = sum(cache.n_unknown for cache in parts)
        self.kind = "pairs" if self.n_answers else "text"
        histories = {cache.template.history for cache in parts if cache.n_answers}
        history, knows_tools = 0 if histories == {0} else None, any(cache.template.knows_tools for cache in parts)
        self.template = dataclasses.replace(parts[0].template, kind=self.kind, history=history, knows_tools=knows_tools)
        self.fingerprint = digest([[cache.fingerprint for cache in parts], list(map(str, self.shares))])
        self.text_fingerprint = digest([[cache.text_fingerprint for cache in parts], list(map(str, self.shares))])

    def __len__(self) -> int:
        return sum(map(len, self.caches.values()))


Data = TokenCache | MixedCache


def mixed(caches: dict[str, TokenCache], weights: Sequence[float]) -> Data:
    return MixedCache(caches, weights) if len(caches) > 1 else next(iter(caches.values()))


def caches_of(data: Data) -> list[TokenCache]:
    return list(data.caches.values()) if isinstance(data, MixedCache) else [data]


class Mixture:
    """Takes turns among its sources, each of which goes through epochs of its own."""

    def __init__(self, data: MixedCache, sequences_of: Callable[[TokenCache], Sequences]) -> None:
        self.sources = {name: sequences_of(cache) for name, cache in data.caches.items()}
        self.shares = data.shares
        self._parts = list(self.sources.values())
        self.length = self._parts[0].length
        self.scored_examples = len(data)
        self.fill = sum(part.fill * share for part, share in zip(self._parts, self.shares, strict=True))
        self.notes = [f"{name}: {note}" for name, part in self.sources.items() for note in part.notes]
        # Each source's share of the turns that those before it leave.
        self._rates = [share / sum(self.shares[index:]) for index, share in enumerate(self.shares)]

    def __len__(self) -> int:
        """An epoch, which ends when the first source has been seen whole."""
        return math.ceil(min(len(part) / share for part, share in zip(self._parts, self.shares, strict=True)))

    def place(self, number: int) -> tuple[int, int]:
        """The source of sequence `number`, and how many sequences that source has given before it."""
        for index, rate in enumerate(self._rates):
            before = math.floor(number * rate)
            if math.floor((number + 1) * rate) > before:
                return index, before
            number -= before
        raise AssertionError("the last rate is 1")

    def shuffled(self, seed: int, first: int, count: int, noise: float = 0.0, bpe_dropout: float = 0.0) -> Batch:
        """As in `Sequences`."""
        places = map(self.place, range(int(first), int(first) + count))
        return _joined(self._parts[i].shuffled(mix(int(seed), i), k, 1, noise, bpe_dropout) for i, k in places)


Stream = Sequences | Mixture


def sources_of(stream: Stream) -> dict[str, Sequences]:
    return stream.sources if isinstance(stream, Mixture) else {"": stream}


def _joined(batches: Iterable[Batch]) -> Batch:
    return Batch(*map(np.concatenate, zip(*batches, strict=True)))
