"""Finds bytes in text. Most helpers take a word of eight, and flag some of them by their top bits."""

import numpy as np

from routing.kernel import Bytes, helper, kernel
from routing.machine import byte, trailing_zeros, wrapping_add

_LINE_FEED, _RETURN, _QUOTE, _BACKSLASH, _SPACE = b'\n\r"\\ '
_ONES = 0x0101010101010101
TOP_BITS = ~(0x7F * _ONES)
_COUNTED_AT_ONCE = 128


@helper
def at_least(eight: int, least: int) -> int:
    return (wrapping_add(eight & ~TOP_BITS, (0x80 - least) * _ONES) | eight) & TOP_BITS


@helper
def other_than(eight: int, char: int) -> int:
    return at_least(eight ^ char * _ONES, 1)


@helper
def special_bytes(eight: int) -> int:
    """Those that cannot stand in a JSON string as they are."""
    return at_least(eight, _SPACE) & other_than(eight, _QUOTE) & other_than(eight, _BACKSLASH) ^ TOP_BITS


@helper
def before_first(flags: int, next_flags: int) -> int:
    """How many bytes of two words come before the first that is flagged. Two at once halve the wait for them."""
    return (trailing_zeros(flags) if flags else 64 + trailing_zeros(next_flags)) >> 3


@helper
def ends_line(char: int) -> bool:
    return char in (_LINE_FEED, _RETURN)


@helper
def end_of_line(text: Bytes, at: int, end: int) -> int:
    while at < end and not ends_line(byte(text, at)):
        at += 1
    return at


@kernel
def count_lines(text: Bytes, start: int, stop: int) -> int:
    """How many lines end in the range, whichever of the three usual ways they end."""
    count = 0
    for first in range(start, stop, _COUNTED_AT_ONCE):
        few = np.uint8(0)  # So that a vector instruction takes many bytes.
        for at in range(_COUNTED_AT_ONCE if first + _COUNTED_AT_ONCE <= stop else stop - first):
            char, after = byte(text, first + at), byte(text, first + at + 1)
            few = np.uint8(few + ((char == _LINE_FEED) | ((char == _RETURN) & (after != _LINE_FEED))))
        count += int(few)
    return count
