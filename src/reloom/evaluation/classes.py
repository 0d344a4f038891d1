"""Figures for a model with choices: how each class fares, and how far its confidence can be trusted."""

import collections
import statistics
from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.special import expit

_CONFUSIONS = 10
_BINS = 10
_SUREST = 1e-7  # float32 cannot tell a smaller doubt from none.
_UNCHANGED = np.array([1.0, 0.0])
_PRIOR_PRECISION = np.array([4.0, 1.0])  # So a handful of answers moves the slope and the intercept little.
_LEAST_SLOPE = 0.05


def score_classes(given: Sequence[str], expected: Sequence[str]) -> dict[str, Any]:
    """Over the classes that were expected or given, as in scikit-learn."""
    pairs = collections.Counter((right.strip(), said.strip()) for right, said in zip(expected, given, strict=True))
    support, answered = (collections.Counter(text.strip() for text in texts) for texts in (expected, given))
    by_class = {
        label: {
            "precision": pairs[label, label] / max(1, answered[label]),
            "recall": pairs[label, label] / max(1, support[label]),
            "f1": 2 * pairs[label, label] / (answered[label] + support[label]),
            "support": support[label],
        }
        for label in sorted({*support, *answered})
    }
    wrong = [
        {"expected": right, "answer": said, "count": n} for (right, said), n in pairs.most_common() if right != said
    ]
    macro_f1 = statistics.fmean(figures["f1"] for figures in by_class.values())
    return {"macro_f1": macro_f1, "by_class": by_class, "confusions": wrong[:_CONFUSIONS]}


def calibrated(logprobs: Sequence[float], calibration: Sequence[float]) -> list[float]:
    """The confidence in answers with these log probabilities. With no calibration, their probabilities."""
    if not calibration:
        return np.exp(np.minimum(logprobs, 0)).tolist()
    return expit(_features(logprobs) @ calibration).tolist()


def fit_calibration(logprobs: Sequence[float], are_right: Sequence[bool]) -> tuple[float, float]:
    """Platt scaling (1999), with a prior that draws it toward no change. It keeps the order of confidences."""
    from scipy.optimize import minimize

    features, right = _features(logprobs), np.array(are_right, float)

    def cost(weights: np.ndarray) -> tuple[float, np.ndarray]:
        odds, pull = features @ weights, _PRIOR_PRECISION * (weights - _UNCHANGED)
        value = np.sum(np.logaddexp(0, odds) - right * odds) + pull @ (weights - _UNCHANGED) / 2
        return value, features.T @ (expit(odds) - right) + pull

    slope, intercept = minimize(cost, _UNCHANGED, jac=True, bounds=[(_LEAST_SLOPE, None), (None, None)]).x
    return float(slope), float(intercept)


def calibration_error(confidences: Sequence[float], are_right: Sequence[bool]) -> float:
    """The mean gap between confidence and accuracy, over ten equal ranges of confidence (Naeini et al., 2015)."""
    bins = np.minimum(np.multiply(confidences, _BINS).astype(int), _BINS - 1)
    return float(np.abs(np.bincount(bins, np.subtract(confidences, are_right))).sum() / len(bins))


def _features(logprobs: Sequence[float]) -> np.ndarray:
    held = np.clip(logprobs, np.log(_SUREST), -_SUREST)
    return np.stack([held - np.log(-np.expm1(held)), np.ones(len(held))], axis=1)
