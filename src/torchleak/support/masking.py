"""Takes secrets and home folders out of what is printed, stored or made to be shared."""

import ast
import copy
import os
import re
import textwrap
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from torchleak.support.secrets.echoes import KnownSecrets
from torchleak.support.secrets.in_python import PythonReader
from torchleak.support.secrets.in_text import secrets_in_text, unescaped
from torchleak.support.secrets.names import (
    LOGIN_OPTIONS,
    Secret,
    SecretName,
    label_of,
    looks_random,
    secret_in,
    shifted,
)
from torchleak.support.secrets.tokens import tokens

MASKED = "<masked>"

_HOME = r"""[/\\](?:home|Users)[/\\]+[^/\\\s'"`:,;()<>\[\]]+"""
_BETWEEN_PARTS = re.compile(r"""["']{1,3}[\s+\\]*[bruf]{0,2}["']{1,3}""")
_MOST_NAMES_IN_A_NOTE = 20
# JSON fields that callers compare or open: our own words, versions, names and paths. A password
# that happens to be `heap` or `train` must not change them.
_IDENTIFIERS = re.compile(
    r"verdict|outcome|standing|tested|inferred|kind|role|metric|counter|category|phase|dtype|size"
    r"|device|step_source|mistake|origin|build|torch|python|numpy|packages?|releases|pin|date"
    r"|scenario|variant|machine|name|function|modules?|file|path|cache|results|site"
)
_ERRORS = ("reason", "error", "raised")


class Mask:
    """Knows a program's secrets from its arguments, its source, its files and the environment.

    So it also finds them where they stand alone, as in the text of an error.
    """

    def __init__(
        self,
        arguments: Sequence[str] = (),
        source: str = "",
        files: Mapping[Path, str] | None = None,
        variables: Mapping[str, str] | None = None,
    ) -> None:
        self._known_secrets = KnownSecrets()
        self._found: dict[str, None] = {}
        for name, value in (*os.environ.items(), *(variables or {}).items()):
            if not (os.path.isabs(value) and os.path.exists(value)):
                label = _variable_label(name, value)
                self._learn(value, _in_value(value, label), is_guess=not label)
        for word, secrets in _in_words(arguments):
            self._learn(word, secrets)
        self._learn_code(source)
        for path, text in (files or {}).items():
            if path.suffix == ".py":
                self._learn_code(text)
            else:
                self._learn(text, _in_text(text), is_guess=True)

    def secrets(self, text: str) -> str:
        """Leaves home folders, for text whose paths must still work."""
        found = _in_text(text)
        self._learn(text, found, is_guess=True)
        return self._without(text, [*found, *self._known_secrets.find(text)])

    def text(self, text: str) -> str:
        return self.homes(self.secrets(text))

    def identifier(self, text: str) -> str:
        """A name, a path or a link. It loses only what cannot be there by chance."""
        echoes = _merged(self._known_secrets.find(text))
        sure = (echo for echo in echoes if looks_random(text[echo.start : echo.end]))
        return self._without(text, [*_in_text(text), *sure])

    def code(self, source: str) -> str:
        """In Python only a literal or a comment holds a secret: `token=args.token` stays."""
        return self.homes(self._code(source))

    def words(self, words: Sequence[str]) -> list[str]:
        """A command line, with its paths. A value is hidden whole, whatever it holds."""
        return [
            self._without(word, [*found, *self._known_secrets.find(word)])
            for word, found in _in_words(words)
        ]

    def data(self, value: Any, field: str = "") -> Any:
        """A value that is about to become JSON. Keys stay, and so do paths outside errors."""
        if isinstance(value, Mapping):
            is_table = field in ("tested", "inferred", "packages")
            return {k: self.data(v, field if is_table else str(k)) for k, v in value.items()}
        if isinstance(value, list | tuple):
            return [self.data(item, field) for item in value]
        if not isinstance(value, str):
            return value
        if _IDENTIFIERS.fullmatch(field):
            return self.identifier(value)
        if field == "source":
            return self._code(value)
        return self.text(value) if field in _ERRORS else self.secrets(value)

    def homes(self, text: str) -> str:
        home = os.path.expanduser("~").rstrip("/")
        own = rf"(?<![\w.]){re.escape(home)}(?![\w-])|" if os.path.isabs(home) else ""
        text, count = re.subn(own + _HOME, "<home>", text)
        if count:
            self._found["a home folder"] = None
        return text

    def take_note(self) -> str:
        """A sentence on what was masked since the last call; empty if nothing was."""
        found, self._found = list(self._found), {}
        more = " and more" * (len(found) > _MOST_NAMES_IN_A_NOTE)
        names = ", ".join(found[:_MOST_NAMES_IN_A_NOTE])
        return f"Masked: {names}{more}." if found else ""

    def with_own_note(self) -> "Mask":
        """Knows the same secrets, and adds nothing to this one's note."""
        twin = copy.copy(self)
        twin._found = {}
        return twin

    def _code(self, source: str) -> str:
        found = [*PythonReader(source).secrets(), *_in_text_of_code(source)]
        # A password such as `admin` may also be the name of a variable.
        names = {(t.start, t.end) for t in tokens(source) if t.kind == "word" and t.text.isalpha()}
        echoes = (echo for echo in self._known_secrets.find(source) if echo[:2] not in names)
        return self._without(source, [*found, *echoes])

    def _learn_code(self, source: str) -> None:
        self._learn(source, PythonReader(source).secrets())
        self._learn(source, _in_text_of_code(source), is_guess=True)

    def _learn(self, text: str, secrets: Iterable[Secret], *, is_guess: bool = False) -> None:
        """A guess that is a short word or number is more likely prose or data than a secret."""
        runs: list[list[Secret]] = []
        for secret in _merged(secrets):
            if runs and _BETWEEN_PARTS.fullmatch(text, runs[-1][-1].end, secret.start):
                runs[-1].append(secret)
            else:
                runs.append([secret])
        for run in runs:
            parts = [text[part.start : part.end] for part in run]
            for value in (*parts, "".join(parts)):
                is_word = value.isalpha() and "passw" not in run[0].what.lower()
                if not (is_guess and len(value) < 12 and (is_word or value.isdigit())):
                    self._known_secrets.add(value, run[0].what)

    def _without(self, text: str, secrets: Iterable[Secret]) -> str:
        parts, end = [], 0
        for secret in _merged(secrets):
            parts += [text[end : secret.start], MASKED]
            self._found[secret.what], end = None, secret.end
        return "".join([*parts, text[end:]])


def _merged(secrets: Iterable[Secret]) -> list[Secret]:
    merged: list[Secret] = []
    for secret in sorted(secrets, key=lambda secret: secret.start):
        if not merged or secret.start > merged[-1].end:
            merged.append(secret)
        elif secret.end > merged[-1].end:
            merged[-1] = merged[-1]._replace(end=secret.end)
    return merged


def _variable_label(name: str, value: str) -> SecretName | None:
    """In the environment, a long `..._KEY` is no dictionary's."""
    return SecretName(name) if name.endswith("_KEY") and len(value) >= 12 else label_of(name)


def _in_value(word: str, label: SecretName | None, start: int = 0) -> list[Secret]:
    return secret_in(word, start, len(word), label) or _in_text(word)


def _in_words(words: Sequence[str]) -> Iterator[tuple[str, list[Secret]]]:
    login_options: tuple[str, ...] = ()
    for before, word in zip(["", *words], words, strict=False):
        name, equals, _ = word.partition("=")
        login_options = LOGIN_OPTIONS.get(before, login_options)
        label = SecretName(before) if before in login_options else label_of(before)
        if before.startswith("-") and label and label.covers(word):
            yield word, _in_value(word, label)
        else:
            yield word, _in_value(word, label_of(name) if equals else None, len(name) + 1)


def _in_text(text: str) -> list[Secret]:
    """An escape may stand for itself, or the text may hold JSON inside a string."""
    forms = dict.fromkeys([text, unescaped(text)])
    return [secret for form in forms for secret in secrets_in_text(form)]


def _in_text_of_code(source: str) -> list[Secret]:
    """In its strings and comments, and all over it if it is not Python after all."""
    found: list[Secret] = []
    for token in tokens(source):
        if token.kind in ("string", "comment"):
            found += shifted(secrets_in_text(unescaped(token.text)), token.start)
    return found if _is_python(source) else [*found, *_in_text(source)]


def _is_python(source: str) -> bool:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            ast.parse(textwrap.dedent(source))
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            return False
    return True
