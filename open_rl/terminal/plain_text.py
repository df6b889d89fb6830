"""Prints text that a model or a data set wrote, so that a terminal shows it and does not obey it."""

import re
import sys

# Control characters but for tab and newline; other line breaks; marks that reorder text; halves of characters.
_NOT_PLAIN = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def plain(text: str) -> str:
    """Returns the text with those characters spelt out, and likewise any that the terminal's encoding lacks."""
    spelt_out = _NOT_PLAIN.sub(lambda found: ascii(found[0])[1:-1], text)
    encoding = sys.stdout.encoding or "utf-8"
    return spelt_out.encode(encoding, "backslashreplace").decode(encoding)


def on_one_line(text: str) -> str:
    return " ".join(plain(text).split())
