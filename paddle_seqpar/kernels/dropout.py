"""Attention dropout as a hash of the key, batch row, model head, query place and key place.

No mask is stored, and no draw depends on how the sequence or the heads are cut. The native kernel has the same hash.
"""

from __future__ import annotations

import numpy as np
import paddle
from paddle import Tensor

from .device import upload
from .interface import ChunkPair

_FIRST_FACTOR, _SECOND_FACTOR, _KEY_FACTOR = 0x7FEB352D, 0x846CA68B, 0x9E3779B1
_SIGN_BIT = 2**31


class Dropout:
    """The draws of one pair. What depends on a query or a key alone is hashed on the host."""

    def __init__(self, pair: ChunkPair, batch: int, heads: int) -> None:
        key_high, key_low = (np.uint32(half) for half in divmod(pair.dropout_key % 2**64, 2**32))
        rows = np.arange(batch, dtype=np.uint32)[:, None]
        model_heads = np.arange(pair.first_head, pair.first_head + heads, dtype=np.uint32)
        of_heads = _mix_on_host((_mix_on_host(key_low + rows) + model_heads) ^ key_high)
        of_queries = _mix_on_host(of_heads[..., None] + np.arange(*pair.queries, dtype=np.uint32))
        self._of_queries = upload(of_queries.view(np.int32))
        self._of_keys = upload((np.arange(*pair.keys, dtype=np.uint32) * np.uint32(_KEY_FACTOR)).view(np.int32))
        self._rate = pair.dropout

    def factors(self, queries: slice, keys: slice, dtype: paddle.dtype) -> Tensor:
        """0 or 1 / (1 - rate) for the pair's `queries` and `keys`, as `[batch, heads, queries, keys]`."""
        draws = _mix_on_device(self._of_queries[:, :, queries].unsqueeze(-1) ^ self._of_keys[keys])
        # Paddle has no uint32, and flipping the sign bit makes int32 order the same.
        kept = (draws ^ _int32(_SIGN_BIT)) >= _int32(int(self._rate * 2**32) ^ _SIGN_BIT)
        return kept.astype(dtype) / (1 - self._rate)


def _mix_on_host(x: np.ndarray) -> np.ndarray:
    x = (x ^ (x >> 16)) * np.uint32(_FIRST_FACTOR)
    x = (x ^ (x >> 15)) * np.uint32(_SECOND_FACTOR)
    return x ^ (x >> 16)


def _mix_on_device(x: Tensor) -> Tensor:
    x = _xor_shifted(x, 16) * _int32(_FIRST_FACTOR)
    x = _xor_shifted(x, 15) * _int32(_SECOND_FACTOR)
    return _xor_shifted(x, 16)


def _xor_shifted(x: Tensor, bits: int) -> Tensor:
    return x ^ paddle.bitwise_right_shift(x, _int32(bits), is_arithmetic=False)


def _int32(bits: int) -> Tensor:
    return paddle.full([], (bits ^ _SIGN_BIT) - _SIGN_BIT, paddle.int32)
