"""Known secrets where they stand with no name, as in the text of an error."""

import json
import re
from collections.abc import Iterator
from urllib.parse import quote, unquote

from torchleak.support.secrets.names import Secret

# Anything shorter, looked for everywhere, would match ordinary words and figures.
_SHORTEST = 4
# A shorter one counts only as a word of its own, or `pass` would eat into `passed`.
_SHORTEST_INSIDE_A_WORD = 8
# A longer one is looked for piece by piece. That costs the same however many secrets are known,
# and finds one that a shortened message or a wrapped line has cut.
_PIECE = 12
# A password that equals one of these must not garble every verdict.
_OUR_WORDS = ("leak", "clean", "cycle", "bounded", "error", "torch", "cuda", "step", "masked")


class KnownSecrets:
    def __init__(self) -> None:
        self._known: set[str] = set()
        self._pieces: dict[str, str] = {}
        self._lengths: dict[str, set[int]] = {}
        """Of the pieces that begin with these characters."""

    def add(self, secret: str, what: str) -> None:
        if secret in self._known:
            return
        self._known.add(secret)
        for form in _forms(secret):
            for start in range(max(1, len(form) - _PIECE + 1)):
                self._add_piece(form[start : start + _PIECE], what)
            for length in range(_SHORTEST + 2, min(len(form), _PIECE)):
                self._add_piece(form[:length] + "...", what)

    def find(self, text: str) -> Iterator[Secret]:
        for start in range(len(text) if self._pieces else 0):
            for length in self._lengths.get(text[start : start + _SHORTEST], ()):
                end = start + length
                if end > len(text) or not (what := self._pieces.get(text[start:end])):
                    continue
                is_inside = text[start - 1 : start].isalnum() or text[end : end + 1].isalnum()
                if length >= _SHORTEST_INSIDE_A_WORD or not is_inside:
                    yield Secret(start, end, what)

    def _add_piece(self, piece: str, what: str) -> None:
        if len(piece) >= _SHORTEST and piece not in _OUR_WORDS and "   " not in piece:
            self._pieces.setdefault(piece, what)
            self._lengths.setdefault(piece[:_SHORTEST], set()).add(len(piece))


def _forms(secret: str) -> set[str]:
    """As a program may print it. What follows a colon is a login's password."""
    parts = {secret, secret.partition(":")[2], re.sub(r"\\(.)", r"\1", secret)}
    parts |= {line.strip() for line in secret.splitlines()}
    return {
        form
        for part in parts | set(map(unquote, parts))
        for form in (
            part,
            repr(part)[1:-1],
            json.dumps(part)[1:-1],
            quote(part, safe="", errors="replace"),
        )
    }
