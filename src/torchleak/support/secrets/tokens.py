"""Python's tokens, from text that may be cut or may not be Python at all."""

import re
from collections.abc import Iterator
from typing import NamedTuple

# Closing quotes are optional, so that no match fails after a long scan.
_TOKEN = re.compile(
    r"""[bBrRuUfF]{0,2}(?:
        \"\"\"(?P<long_double>(?:[^"\\]+|\\.?|"(?!""))*)(?:\"\"\")?
        |'''(?P<long_single>(?:[^'\\]+|\\.?|'(?!''))*)(?:''')?
        |"(?P<double>(?:[^"\\\n]+|\\.?)*)"?
        |'(?P<single>(?:[^'\\\n]+|\\.?)*)'?)
    |\#(?P<comment>[^\n]*)
    |(?P<word>\w+)
    |(?P<continuation>\\\r?\n)
    |(?P<sign>[=!<>:]=|[^\w \t\r])""",
    re.VERBOSE | re.DOTALL,
)


class Token(NamedTuple):
    kind: str
    text: str
    """For a string or a comment, what is inside it."""
    start: int
    end: int

    @property
    def sign(self) -> str:
        return self.text if self.kind == "sign" else ""


def tokens(text: str, start: int = 0) -> Iterator[Token]:
    for match in _TOKEN.finditer(text, start):
        group = str(match.lastgroup)
        if group != "continuation":
            kind = "string" if group.endswith(("double", "single")) else group
            yield Token(kind, match[group], *match.span(group))
