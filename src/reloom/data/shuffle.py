"""Randomness that can be asked for at any place, with no state and no table."""

_MASK = (1 << 64) - 1
_ROUNDS = 6


def mix(*values: int) -> int:
    """Hashes integers to 64 well-mixed bits, with the SplitMix64 finaliser."""
    state = 0
    for value in values:
        state = (state + value + 0x9E3779B97F4A7C15) & _MASK
        state = ((state ^ state >> 30) * 0xBF58476D1CE4E5B9) & _MASK
        state = ((state ^ state >> 27) * 0x94D049BB133111EB) & _MASK
        state ^= state >> 31
    return state


def permute(index: int, size: int, key: int) -> int:
    """Where a permutation of `range(size)`, chosen by `key`, sends `index`.

    A Feistel network permutes the next power of four; applying it until the result is in range permutes `size`.
    """
    bits = ((size - 1).bit_length() + 1) // 2
    low = (1 << bits) - 1
    while True:
        left, right = index >> bits, index & low
        for round_ in range(_ROUNDS):
            left, right = right, (left + mix(key + (right * _ROUNDS + round_))) & low
        index = left << bits | right
        if index < size:
            return index
