"""Text from scripts, names and errors is shown, never interpreted."""

import re

_CONTROL = re.compile(
    "[\x00-\x08\x0b-\x1f\x7f-\x9f"
    "\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069"  # these reorder or break a line
    "\ud800-\udfff\ufffe\uffff]"
)


def printable(text: str) -> str:
    """Spell out the characters that a terminal or a browser would obey."""
    return _CONTROL.sub(lambda match: ascii(match.group())[1:-1], text)


def encodable(text: str) -> str:
    """Spell out the bytes of a file name or an argument that are not UTF-8."""
    return text.encode(errors="backslashreplace").decode()
