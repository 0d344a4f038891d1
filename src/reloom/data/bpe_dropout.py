"""BPE dropout (Provilkov et al., 2020) on token ids, so that the token cache and its plan stay as they are."""

import functools
import itertools

import numpy as np

from reloom.data.tokenizer import Tokenizer

Span = tuple[int, int]


class BpeDropout:
    """Spells a token as BPE would if it skipped one of the token's merges. Merges go in the order of their ids."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._texts = [tokenizer.token_bytes(token).decode(errors="replace") for token in range(tokenizer.vocab_size)]
        # A character's own piece comes after its byte's, and so wins. A part of a character is never split or merged.
        self._ids = {text: token for token, text in enumerate(self._texts) if text and "\ufffd" not in text}
        self._spellings = functools.cache(self._other_spellings)

    def spell(self, tokens: np.ndarray, rate: float, random: np.random.RandomState) -> list[list[int]]:
        """The pieces of each token, each of whose merges is skipped with probability `rate`."""
        others, skipped = map(self._spellings, tokens.tolist()), random.geometric(rate, len(tokens)) - 1
        return [
            spellings[merge] if merge < len(spellings) else [token]
            for token, spellings, merge in zip(tokens.tolist(), others, skipped.tolist(), strict=True)
        ]

    def _other_spellings(self, token: int) -> list[list[int]]:
        text = self._texts[token]
        if not all(character in self._ids for character in text):
            return []
        pieces, merges = self._merged(text)
        return [self._merged(text, merge)[0] for merge in merges] if pieces == [token] else []

    def _merged(self, text: str, skipped: Span | None = None) -> tuple[list[int], list[Span]]:
        """The pieces that BPE makes of `text`, and the span that each of its merges made."""
        cuts, merges = list(range(len(text) + 1)), []
        while candidates := [
            (self._ids[text[start:end]], start, cut, end)
            for start, cut, end in zip(cuts, cuts[1:], cuts[2:], strict=False)
            if text[start:end] in self._ids and (start, end) != skipped
        ]:
            _, start, cut, end = min(candidates)
            cuts.remove(cut)
            merges.append((start, end))
        return [self._ids[text[start:end]] for start, end in itertools.pairwise(cuts)], merges
