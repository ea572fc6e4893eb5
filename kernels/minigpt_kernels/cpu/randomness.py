"""The reference's counter-based PRNG, vectorised. Compute-bound: four multiplications per word."""

from minigpt_kernels.cpu.jit import jit_inline
from minigpt_kernels.cpu.vectors import Vector, iota


@jit_inline
def _mix_bits(bits: Vector) -> Vector:
    bits = (bits ^ (bits >> 16)) * 0x85EBCA6B
    bits = (bits ^ (bits >> 13)) * 0xC2B2AE35
    return bits ^ (bits >> 16)


@jit_inline
def generate_random_words(key: int, start: int) -> Vector:
    """Return LANES random words of the stream for `key`, from index `start`. Word w represents (w + 0.5) / 2³²."""
    return _mix_bits(_mix_bits(iota(key + start)) ^ (key >> 32))


def to_signed_int64(key: int) -> int:
    """Reinterpret an unsigned 64-bit `key` as int64, the integer type of kernel arguments."""
    return (key + 2**63) % 2**64 - 2**63
