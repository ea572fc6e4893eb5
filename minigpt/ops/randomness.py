"""A counter-based random number generator: the n-th number for a key is a hash of the key and n.

It is stateless, so its output is independent of the backend and evaluation order, and reproducible after a resume.
"""

import hashlib

import numpy as np

from minigpt.ops.arrays import Array


def derive_key(*labels: int) -> int:
    """Hash labels such as (seed, step) to a 64-bit key. Different labels give independent keys."""
    return int.from_bytes(hashlib.blake2b(",".join(map(str, labels)).encode(), digest_size=8).digest(), "little")


def mix_bits(bits: Array) -> Array:
    """Apply MurmurHash3's finaliser to the uint32 `bits`, so that each output bit depends on every input bit."""
    bits = (bits ^ (bits >> 16)) * np.uint32(0x85EBCA6B)
    bits = (bits ^ (bits >> 13)) * np.uint32(0xC2B2AE35)
    return bits ^ (bits >> 16)


def uniform(key: int, count: int, start: int = 0) -> Array:
    """Return `count` uniform float64 samples in (0, 1), from offset `start` of the random stream of `key`."""
    counters = np.arange(count, dtype=np.uint32) + np.uint32((key + start) % 2**32)
    return (mix_bits(mix_bits(counters) ^ np.uint32(key >> 32)) + 0.5) / 2**32
