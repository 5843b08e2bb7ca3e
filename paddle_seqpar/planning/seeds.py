"""Seeds derived from names and counters, so that no generator state has to be stored or sent."""

import hashlib


def derive_seed(*parts: int | str | bytes) -> int:
    """A positive 63-bit seed that depends on every part, and is the same in every process."""
    digest = hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1 | 1
