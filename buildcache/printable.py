"""Spells out the characters that could break a line, drive a terminal or reorder its text."""

# Joiners and wide spaces are not here, since ordinary writing needs them.
UNPRINTABLE = (
    "[\x00-\x1f\x7f-\x9f"  # controls
    "\u061c\u200e\u200f\u202a-\u202e\u2066-\u206f"  # directions
    "\u200b\u2028\u2029\u2060-\u2064\ufeff\ufff9-\ufffb"  # invisible marks and separators
    "\ud800-\udfff\ufffe\uffff]"  # not text: a file name's bytes that are not UTF-8
)


def printable(text: str, keep: str = "") -> str:
    if text.isprintable():
        return text
    import re

    return re.sub(UNPRINTABLE, lambda c: c[0] if c[0] in keep else ascii(c[0])[1:-1], text)
