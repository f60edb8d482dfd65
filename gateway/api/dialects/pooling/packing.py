"""A vector's bytes in the number type and byte order that a request asks for."""

import bisect
import functools
import math
import struct
from typing import Literal

NumberType = Literal["float32", "float16", "bfloat16", "fp8_e4m3", "fp8_e5m2"]
ByteOrder = Literal["native", "little", "big"]

# Bits of exponent and of fraction, and how many of the highest codes are not finite numbers.
_LAYOUTS = {
    "float16": (5, 10, 2**10),
    "bfloat16": (8, 7, 2**7),
    "fp8_e4m3": (4, 3, 1),
    "fp8_e5m2": (5, 2, 2**2),
}


def numbers(vector: bytes) -> tuple[float, ...]:
    return struct.unpack(f"<{len(vector) // 4}f", vector)


def packed(vector: bytes, kind: NumberType, order: ByteOrder) -> bytes:
    """`vector` is little-endian float32. A number too large for the type becomes its largest."""
    prefix = ">" if order == "big" else "<"
    if kind == "float32":
        return struct.pack(f">{len(vector) // 4}f", *numbers(vector)) if order == "big" else vector
    exponent_bits, fraction_bits, _ = _LAYOUTS[kind]
    sign, values = 2 ** (exponent_bits + fraction_bits), _values(kind)
    codes = [_nearest(values, abs(n)) + sign * (math.copysign(1, n) < 0) for n in numbers(vector)]
    return struct.pack(f"{prefix}{len(codes)}{'B' if sign == 2**7 else 'H'}", *codes)


@functools.cache
def _values(kind: str) -> list[float]:
    """Of each code without a sign, in order."""
    exponent_bits, fraction_bits, not_finite = _LAYOUTS[kind]
    bias, one = 2 ** (exponent_bits - 1) - 1, 2**fraction_bits
    fields = (divmod(code, one) for code in range(one * 2**exponent_bits - not_finite))
    return [(bool(e) + fraction / one) * 2.0 ** (max(e, 1) - bias) for e, fraction in fields]


def _nearest(values: list[float], number: float) -> int:
    """Of two that are equally near, the even code."""
    above = bisect.bisect_left(values, number, 1, len(values) - 1)
    middle = (values[above - 1] + values[above]) / 2
    return above - (number < middle or (number == middle and above % 2 == 1))
