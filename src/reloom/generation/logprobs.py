"""Log probabilities as the model gives them, before any ban, penalty or temperature."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from reloom.data.template import Template

_LOWEST = -9999.0  # JSON has no infinity.


@dataclasses.dataclass(frozen=True)
class TokenLogprob:
    token: int
    text: str
    logprob: float | None  # None for the first token of a prompt.
    top: tuple["TokenLogprob", ...] = ()  # The likeliest tokens in its place, in descending order.

    @classmethod
    def unscored(cls, template: Template, token: int) -> "TokenLogprob":
        return cls(token, template.spelt([token]), None)


def logprobs_of(template: Template, logits: np.ndarray, tokens: Sequence[int], count: int) -> list[TokenLogprob]:
    """Of each token under its row of `logits`, with the `count` likeliest."""
    entries = []
    for row, token in zip(logits, tokens, strict=True):
        shifted = row - row.max()
        total = np.log(np.exp(shifted).sum())
        ids = [*_likeliest(row, count), token]
        values = np.nan_to_num(shifted[ids] - total, nan=_LOWEST, neginf=_LOWEST).tolist()
        *top, own = (TokenLogprob(i, template.spelt([i]), value) for i, value in zip(ids, values, strict=True))
        entries.append(dataclasses.replace(own, top=tuple(top)))
    return entries


def _likeliest(row: np.ndarray, count: int) -> list[int]:
    if count <= 1:
        return [int(row.argmax())][:count]
    ids = np.sort(np.argpartition(row, -count)[-count:])
    return ids[np.argsort(-row[ids], kind="stable")].tolist()
