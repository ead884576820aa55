"""Literals under secret-like names in Python, and in JSON and TOML, which read much like it.

It follows tokens and brackets, not a syntax tree: reports show single lines, and text that is cut.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, pairwise
from typing import NamedTuple

from torchleak.support.secrets.names import Secret, SecretName, label_of, secret_in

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
# Functions whose first string names a setting, and whose next argument is its value or default.
_BY_NAME = re.compile(r"get|pop|set|setdefault|[gs]etattr|(get|set|put)?env|get_\w+|DEFINE_\w+")
_TAKES_A_SECRET = re.compile(r"(?i:login|authenticate|set_?(?:api_?key|password|token))|\w+Auth")
_TAKES_NO_SECRET = re.compile(
    r"open|Path|input|getpass|print|(en|de)code|[lr]?(strip|split)|replace|read\w*|load\w*"
    r"|(starts|ends)with|remove(pre|suf)fix|tokenize\w*"
)
_COMPARED_WITH = re.compile(r"""["']{1,3}\s*(?:[=!]=|(?:not )?in\b)\s*([\w.\["'(\]-]{1,200})""")
_WRAPS = ("str", "join", "field", "Field", "SecretStr", "b64decode")
_VALUE_KEYWORDS = ("default", "value", "const", "fallback")
_SHORTEST_PIN, _SHORTEST_NUMERIC_TOKEN = 4, 7  # a shorter `token` is an index into a vocabulary


class Token(NamedTuple):
    kind: str
    text: str
    """For a string or a comment, what is inside it."""
    start: int
    end: int

    @property
    def sign(self) -> str:
        return self.text if self.kind == "sign" else ""


_NOTHING = Token("", "", 0, 0)


def tokens(text: str, start: int = 0) -> Iterator[Token]:
    for match in _TOKEN.finditer(text, start):
        group = str(match.lastgroup)
        if group != "continuation":
            kind = "string" if group.endswith(("double", "single")) else group
            yield Token(kind, match[group], *match.span(group))


@dataclass
class _Scope:
    """A statement, or what is between two brackets."""

    bracket: str = ""
    callee: str = ""
    inherited: SecretName | None = None
    """Covers every item."""
    value: SecretName | None = None
    """Covers this item."""
    operand: SecretName | None = None
    """Covers what follows its `==`, `!=` or `in`."""
    keyword: str = ""
    """`if` within a condition, `for` within a loop's targets."""
    target: SecretName | None = None
    """The secret-like name that an `=` or a `:` would assign to."""
    subject: SecretName | None = None
    """A name given as a string, as in `add_argument("--token", default=...)`."""
    items: int = 0
    length: int = 0
    """Of this item so far, in words and strings, with `a.b` as one."""

    @property
    def label(self) -> SecretName | None:
        return self.operand or (None if self.keyword else self.value)


class PythonReader:
    def __init__(self, text: str) -> None:
        self._text = text
        self._scopes: list[_Scope] = []
        self._function: SecretName | None = None
        self.position = 0
        """How far it has read."""

    def secrets(self, start: int = 0, label: SecretName | None = None) -> Iterator[Secret]:
        """With a label, reads only the expression at `start`, which that name is given."""
        self._scopes = [_Scope(value=label)]
        before = _NOTHING
        code = (token for token in tokens(self._text, start) if token.kind != "comment")
        for token, after in pairwise(chain(code, [_NOTHING])):
            self.position = token.end
            if label and len(self._scopes) == 1 and _ends_expression(before, token):
                self.position = token.start
                return
            if token.kind == "string":
                yield from self._string(token, before, after)
            elif token.kind == "word":
                yield from self._word(token, before)
            elif token.text == "\n" and len(self._scopes) > 1:
                continue
            else:
                self._sign(token.text, before, after)
            before = token

    def _string(self, token: Token, before: Token, after: Token) -> list[Secret]:
        scope = self._scopes[-1]
        label, own = scope.label, label_of(token.text)
        scope.length += 1
        if other := _COMPARED_WITH.match(self._text, token.end):
            label = _compared(_surest(*map(label_of, re.findall(r"[\w-]+", other[1]))))
            label = label and (label.doubted if own else label)  # "api_key" in secrets
        elif before.sign in ("==", "!="):
            label = scope.operand
        elif (after.sign in (":", "=") and before.sign != "=") or scope.bracket == "subscript":
            scope.target = own or scope.target
            label = label and label.doubted if scope.bracket or scope.length == 1 else label
        elif scope.items == 0 and _BY_NAME.fullmatch(scope.callee):
            label = label and label.doubted
        elif re.fullmatch(r"-\w", token.text):
            label = None
        found = secret_in(self._text, token.start, token.end, label)
        if own and after.sign in (",", ")") and not found:
            scope.subject = own
        return found

    def _word(self, token: Token, before: Token) -> list[Secret]:
        scope, word = self._scopes[-1], token.text
        own = label_of(word)
        if before.sign != ".":
            scope.length += 1
            scope.target = own or scope.target
        elif own or (scope.target and "token" in scope.target.name.lower()):
            scope.target = own
        if before.text == "def":
            self._function = own and own.doubted
        elif word == "return":
            scope.value = self._function
        elif word == "in" and scope.keyword == "for":
            scope.value, scope.keyword = _surest(_compared(scope.target), scope.value), ""
        elif word == "in":
            scope.operand = _compared(scope.target)
        elif word in ("if", "for", "else", "and", "or"):
            scope.keyword = {"if": "if", "for": "for", "else": ""}.get(word, scope.keyword)
            scope.target = scope.operand = None
        if not (label := scope.label) or scope.bracket == "subscript":
            return []
        if word.isdigit():
            least = _SHORTEST_NUMERIC_TOKEN if "token" in label.name.lower() else _SHORTEST_PIN
            is_secret = len(word) >= least and label.is_sure and before.sign != "."
            return secret_in(self._text, token.start, token.end, label if is_secret else None)
        # `TOKEN=a1b2c3d4e5f6`, from a shell, is valid Python too.
        is_bare = before.sign in ("=", ":") and word.isalnum() and not word.isalpha()
        return secret_in(self._text, token.start, token.end, label.doubted if is_bare else None)

    def _sign(self, sign: str, before: Token, after: Token) -> None:
        scope = self._scopes[-1]
        if sign in (",", "==", "!="):
            scope.operand = None if sign == "," else _compared(scope.target)
        if sign in ("\n", ";"):
            self._scopes[-1] = _Scope(scope.bracket)
        elif sign in ("(", "[", "{"):
            self._scopes.append(_opened(sign, before, scope))
        elif sign in (")", "]", "}") and len(self._scopes) > 1:
            self._scopes.pop()
            outer = self._scopes[-1]
            if not scope.callee and after.text in ("=", ":", "==", "!=", "in", "not"):
                outer.target = scope.target or outer.target
            elif after.text == "or" and _BY_NAME.fullmatch(scope.callee):
                outer.value = _surest(scope.subject, outer.value)  # getenv("TOKEN") or ...
        elif sign == "," and scope.bracket and scope.keyword != "for":
            scope.value = _named_by(before, scope) or scope.inherited
            scope.items, scope.length, scope.keyword = scope.items + 1, 0, ""
            scope.target = scope.target if not scope.callee and scope.bracket == "(" else None
        elif sign in ("=", ":="):
            scope.value, scope.keyword, scope.target = _assigned(before, scope), "", None
        elif sign == ":" and (scope.bracket == "{" or scope.length == 1):
            is_paired = before.text in _VALUE_KEYWORDS  # {"name": "TOKEN", "value": ...}
            scope.value = _surest(scope.target, scope.value, scope.subject if is_paired else None)
        elif sign == ":" and not scope.bracket:
            self._scopes[-1] = _Scope()  # the body of an `if` or a `def`, on the same line


def _ends_expression(before: Token, token: Token) -> bool:
    if token.kind == "string":
        return False
    if token.kind == "word":
        return before.kind != "" and before.sign not in (".", "+")
    return token.text not in ("(", "[", "{", ".", "+")


def _opened(bracket: str, before: Token, outer: _Scope) -> _Scope:
    label = outer.label
    is_keyword = before.text in ("in", "or", "and", "else", "return", "if", "not")
    follows_a_value = (before.kind == "word" and not is_keyword) or before.sign in (")", "]")
    if not follows_a_value or bracket == "{":
        return _Scope(bracket, "", label, label)
    if bracket == "[":
        return _Scope("subscript")
    if _TAKES_A_SECRET.fullmatch(before.text):
        label = _surest(label, SecretName(before.text, True))
    elif _TAKES_NO_SECRET.fullmatch(before.text):
        label = label and label.doubted
    elif label and label.is_everyday and "token" in label.name:
        label = label if _BY_NAME.fullmatch(before.text) or before.text in _WRAPS else label.doubted
    elif not label and (own := label_of(before.text)):
        label = own.doubted
    return _Scope(bracket, before.text, label, label)


def _named_by(item: Token, scope: _Scope) -> SecretName | None:
    """For what follows a name in a string: `getenv("TOKEN", ...)` and `["--token", ...]`."""
    label = scope.subject
    if not label or item.kind != "string" or item.text != label.name or scope.length > 1:
        return None
    is_column = label.name.islower() and (_compared(label) != label or scope.bracket == "[")
    is_setting = label.name.startswith("--") or _BY_NAME.fullmatch(scope.callee)
    return _surest(label if is_setting or not is_column else label.doubted, scope.inherited)


def _assigned(name: Token, scope: _Scope) -> SecretName | None:
    if scope.callee in ("", "dict"):
        return _surest(scope.target, scope.value)
    if name.text in _VALUE_KEYWORDS:
        return _surest(scope.subject, scope.inherited)
    if scope.target and scope.inherited and scope.inherited.is_sure and name.text == "key":
        return scope.inherited  # login(key=...)
    # Other keywords, such as `help`, are about the secret.
    return _surest(scope.target, scope.inherited and scope.inherited.doubted)


def _compared(label: SecretName | None) -> SecretName | None:
    """Programs compare and loop over a vocabulary's tokens and a dictionary's keys."""
    return label.doubted if label and (label.is_everyday or not label.is_sure) else label


def _surest(*labels: SecretName | None) -> SecretName | None:
    return max(filter(None, labels), key=lambda label: label[1:], default=None)
