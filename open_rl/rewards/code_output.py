"""Compares what a program has printed with what it should print."""

import re
from decimal import MAX_EMAX, Decimal, localcontext

# Digits with zeros before them are no number, but a bit string, a time or a code.
_NUMBER = re.compile(r"[-+]?((0|[1-9][0-9]*)(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]{1,3})?")
_TOLERANCE = Decimal("1e-6")


def prints_the_same(found: str, wanted: str) -> bool:
    """Whether two outputs have the same lines, but for the spaces around each. Numbers are compared by value."""
    found_lines = [line.strip() for line in found.strip().split("\n")]
    wanted_lines = [line.strip() for line in wanted.strip().split("\n")]
    return len(found_lines) == len(wanted_lines) and all(map(_is_the_same_line, found_lines, wanted_lines))


def _is_the_same_line(found: str, wanted: str) -> bool:
    if found == wanted:
        return True
    found_words, wanted_words = found.split(), wanted.split()
    # A line without numbers may be a drawing, in which spaces matter.
    has_numbers = any(re.fullmatch(r"[-+.\deE]*\d\.?", word) for word in wanted_words)
    return has_numbers and len(found_words) == len(wanted_words) and all(map(_is_the_same, found_words, wanted_words))


def _is_the_same(found: str, wanted: str) -> bool:
    if found == wanted:
        return True
    if not (_NUMBER.fullmatch(found) and _NUMBER.fullmatch(wanted)):
        return False
    with localcontext(Emax=MAX_EMAX):  # A program may print millions of digits.
        error = abs(Decimal(found) - Decimal(wanted))
        if wanted.lstrip("+-").isdecimal():  # A relative tolerance would let 1000000008 pass for 1000000007.
            return error <= _TOLERANCE
        return error <= _TOLERANCE * max(Decimal(1), abs(Decimal(wanted)))
