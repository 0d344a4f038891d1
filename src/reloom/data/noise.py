"""Token noise, which keeps a model from learning by heart the data that it sees many times."""

import numpy as np

from reloom.data.tokenizer import Tokenizer

_CLEAN_EPOCHS, _RISING_EPOCHS = 3, 6


def noise_in(epoch: int, most: float) -> float:
    """The share of inputs to replace in an epoch, counted from 0. It does not depend on how long the run will be."""
    return most * min(max((epoch + 1 - _CLEAN_EPOCHS) / _RISING_EPOCHS, 0), 1)


def with_noise(inputs: np.ndarray, share: float, key: int, tokenizer: Tokenizer) -> np.ndarray:
    """Replaces tokens of text by random ones. Padding and the marks of roles stay."""
    random, is_text = np.random.RandomState(key % 2**32), tokenizer.byte_counts > 0  # Its stream never changes.
    others = random.choice(np.flatnonzero(is_text), inputs.shape)
    return np.where(is_text[inputs] & (random.random_sample(inputs.shape) < share), others, inputs)
