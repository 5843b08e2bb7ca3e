"""A shuffle that is computed, not stored, so that it takes no memory and can start anywhere."""

from ..planning.seeds import derive_seed

_ROUNDS = 6


def shuffled(index: int, count: int, *key: int | str) -> int:
    """Where the permutation of range(count) that `key` picks sends `index`.

    A Feistel network permutes the next power of four, and is applied again until the result is below `count`.
    """
    half = max(2, ((count - 1).bit_length() + 1) // 2)
    mask = (1 << half) - 1
    while True:
        left, right = index >> half, index & mask
        for turn in range(_ROUNDS):
            left, right = right, (left + (derive_seed(*key, turn, right) >> 1)) & mask
        index = left << half | right
        if index < count:
            return index
