"""Other ways to put a question, made from the words of a list of questions and answers. No model writes them."""

import collections
import math
from collections.abc import Sequence
from typing import TypeVar

import numpy as np

_MARKS = '?.,!:;"¿¡？。؟'
_REFRAMED = 0.6  # Of the rewordings. The others keep their own frame.
_DROPPED, _KEPT_FROM_FRAME, _TAKEN_FROM_ANSWER = 0.2, 0.25, 0.15  # For each word.
_STRAY, _OWN_FRAMES, _CARELESS = 0.2, 0.7, 0.1
_MOST_FROM_ANSWER = 8  # A long answer gives no more words than one of this many.
_FEWEST_USES, _COMMON_SHARE = 3, 0.12
_TRIES = 8
T = TypeVar("T")


def _words(text: str) -> list[str]:
    return [word for part in text.split() if (word := part.strip(_MARKS))]


def _uses(texts: Sequence[str]) -> collections.Counter[str]:
    return collections.Counter(word for text in texts for word in set(_words(text.lower())))


class Reworder:
    """A question's frame is its common words. The rewordings are no sentences, but they teach that the rest decides."""

    def __init__(self, pairs: Sequence[tuple[str, str]], general: Sequence[str]) -> None:
        """`general` are questions on other subjects."""
        self._pairs, questions = pairs, [question for question, _ in pairs]
        self._own, self._general = ([_words(text) for text in texts] for texts in (questions, general))
        own, other = _uses(questions), _uses(general)
        self._common = {word for word, count in other.items() if count >= _FEWEST_USES}
        self._common |= {word for word, count in own.items() if count > max(_FEWEST_USES, _COMMON_SHARE * len(pairs))}
        self._rows = collections.defaultdict[str, list[int]](list)
        for index, pair in enumerate(pairs):
            for word in _uses([" ".join(pair)]):
                self._rows[word].append(index)
        total = len(pairs) + len(general) + 1
        self._weights = {word: math.log(total / (len(rows) + other[word])) ** 2 for word, rows in self._rows.items()}

    def reword(self, index: int, random: np.random.RandomState) -> str:
        """One that is closer to this row than to any with another answer, or else the question itself."""
        question = self._pairs[index][0]
        for _ in range(_TRIES if self._own[index] else 0):
            words = self._reframed(index, random) if random.rand() < _REFRAMED else self._disturbed(index, random)
            if random.rand() < _STRAY:
                words.insert(random.randint(len(words)) + 1, _any(_any(self._general, random), random))
            if self._points_to(index, words):
                text = " ".join(words)
                ending = question.rstrip()[len(question.rstrip().rstrip(_MARKS)) :]
                return text.lower() if random.rand() < _CARELESS else text[0].upper() + text[1:] + ending
        return question

    def _reframed(self, index: int, random: np.random.RandomState) -> list[str]:
        """Its telling words, and some of its answer's, in another question's frame."""
        frame, telling = self._split(self._own[index])
        words = _thinned(telling or frame, random)
        words += [word for word in self._from_answer(index, random) if word not in words]
        if random.rand() < 0.5:
            random.shuffle(words)
        result = self._split(_any(self._own if random.rand() < _OWN_FRAMES else self._general, random))[0]
        for word in frame:
            if random.rand() < _KEPT_FROM_FRAME:
                result.insert(random.randint(min(1, len(result)), len(result) + 1), word.lower())
        places = sorted(random.randint(min(2, len(result)), len(result) + 1, len(words)))
        for place, word in reversed(list(zip(places, words, strict=True))):
            result.insert(place, word)
        return result

    def _disturbed(self, index: int, random: np.random.RandomState) -> list[str]:
        """With words dropped, added and moved."""
        words, others = _thinned(self._own[index], random), self._split(_any(self._own, random))[0]
        added = [word for word in others if random.rand() < _DROPPED] + self._from_answer(index, random)
        for word in added + ([words.pop(random.randint(len(words)))] if random.rand() < 0.5 else []):
            words.insert(random.randint(len(words) + 1), word)
        return words

    def _from_answer(self, index: int, random: np.random.RandomState) -> list[str]:
        words = self._split(_words(self._pairs[index][1]))[1]
        return [word for word in words if random.rand() < _TAKEN_FROM_ANSWER * min(1, _MOST_FROM_ANSWER / len(words))]

    def _split(self, words: list[str]) -> tuple[list[str], list[str]]:
        """The common ones, and the others."""
        return [w for w in words if w.lower() in self._common], [w for w in words if w.lower() not in self._common]

    def _points_to(self, index: int, words: list[str]) -> bool:
        scores = collections.defaultdict[int, float](float)
        for word in dict.fromkeys(map(str.lower, words)):
            for row in self._rows.get(word, ()):
                scores[row] += self._weights[word]
        answer = self._pairs[index][1]
        return scores[index] > max((x for row, x in scores.items() if self._pairs[row][1] != answer), default=0)


def _thinned(words: list[str], random: np.random.RandomState) -> list[str]:
    return [word for word in words if random.rand() >= _DROPPED] or [_any(words, random)]


def _any(items: Sequence[T], random: np.random.RandomState) -> T:
    return items[random.randint(len(items))]
