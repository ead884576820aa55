"""Literals under secret-like names in Python, and in JSON and TOML, which read much like it.

It follows tokens and brackets, not a syntax tree: reports show single lines, and text that is cut.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, pairwise
from keyword import iskeyword

from torchleak.support.secrets.calls import (
    BY_NAME,
    COMPARES,
    TAKES_NO_SECRET,
    WRAPS,
    label_of_arguments,
)
from torchleak.support.secrets.names import LOGIN_OPTIONS, Secret, SecretName, label_of, secret_in
from torchleak.support.secrets.tokens import Token, tokens

_NOTHING = Token("", "", 0, 0)
_CONNECTIVES = ("if", "for", "else", "and", "or")
_USES = ("=", ".", ",", ":")  # after these, `match` and `case` are variables
_VALUE_KEYWORDS = ("default", "value", "const", "fallback")
_SHORTEST_PIN, _SHORTEST_NUMERIC_TOKEN = 4, 7  # a shorter `token` is an index into a vocabulary


@dataclass
class _Scope:
    """A statement, or what is between two brackets."""

    bracket: str = ""
    callee: str = ""
    inherited: SecretName | None = None
    """Covers every item."""
    value: SecretName | None = None
    """Covers this item."""
    first_literal: int = 0
    """Where this clause begins among the reader's literals. `and`, `=` and the like end it."""
    compares: str = ""
    """The operator, the function or the `case` that makes this clause a comparison."""
    operand: SecretName | None = None
    """The surest name in this clause. In a comparison, it covers the literals on both sides."""
    login_options: tuple[str, ...] = ()
    """Of the program that this list runs."""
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
        return None if self.keyword or self.compares else self.value

    def compare(self, how: str) -> None:
        self.compares, self.operand = self.compares or how, _surest(self.operand, self.target)
        self.target = None

    @property
    def is_data(self) -> bool:
        """False where a literal here selects or converts, as in `["db"]` and `encode("utf-8")`."""
        is_lookup = self.items == 0 and BY_NAME.fullmatch(self.callee)
        return not (
            self.bracket == "subscript" or is_lookup or TAKES_NO_SECRET.fullmatch(self.callee)
        )


class PythonReader:
    def __init__(self, text: str) -> None:
        self._text = text
        self._scopes: list[_Scope] = []
        self._function: SecretName | None = None
        self._literals: list[Token] = []
        """Those that a comparison may yet claim."""
        self._matched: list[tuple[int, SecretName | None]] = []
        """The indent and the subject of each `match` around this line."""
        self.position = 0
        """How far it has read."""

    def secrets(self, start: int = 0, label: SecretName | None = None) -> Iterator[Secret]:
        """With a label, reads only the expression at `start`, which that name is given."""
        self._scopes, self._literals = [_Scope(value=label)], []
        before = _NOTHING
        code = (token for token in tokens(self._text, start) if token.kind != "comment")
        for token, after in pairwise(chain(code, [_NOTHING])):
            self.position = token.end
            if label and len(self._scopes) == 1 and _ends_expression(before, token):
                self.position = token.start
                return
            if token.kind == "string":
                # What follows a given expression may be prose: `password="..." is wrong`.
                is_last = label and len(self._scopes) == 1
                yield from self._string(token, before, _NOTHING if is_last else after)
            elif token.text == "\n" and len(self._scopes) > 1:
                continue
            else:
                if _ends_clause(token, self._scopes[-1]):
                    yield from self._end_clause(self._scopes[-1])
                if token.kind == "word":
                    yield from self._word(token, before, after)
                else:
                    self._sign(token.text, before, after)
            before = token
        for scope in reversed(self._scopes):
            yield from self._end_clause(scope)

    def _end_clause(self, scope: _Scope) -> Iterator[Secret]:
        operand = _surest(scope.operand, scope.target)
        if scope.compares and operand:
            label = operand.compared
            for literal in self._literals[scope.first_literal :]:
                is_name = literal.text[-1:].isalpha() and label_of(literal.text)
                is_looked_up = is_name and scope.compares == "in"  # "api_key" in secrets
                yield from self._covered(literal, label.doubted if is_looked_up else label)
            del self._literals[scope.first_literal :]
        if scope.keyword == "match":
            self._matched[-1] = self._matched[-1][0], operand
        scope.first_literal, scope.compares, scope.operand = len(self._literals), "", None

    def _covered(self, literal: Token, label: SecretName | None) -> list[Secret]:
        if label and literal.kind == "word":
            least = _SHORTEST_NUMERIC_TOKEN if "token" in label.name.lower() else _SHORTEST_PIN
            label = label if len(literal.text) >= least and label.is_sure else None
        return secret_in(self._text, literal.start, literal.end, label)

    def _string(self, token: Token, before: Token, after: Token) -> list[Secret]:
        scope = self._scopes[-1]
        label, own = scope.label, label_of(token.text)
        scope.length += 1
        if scope.bracket == "subscript" and not own and (table := self._scopes[-2].target):
            joined = label_of(f"{token.text}_{table.name}")  # `tokens["hf"]` is `hf_tokens`
            own = joined if joined and joined.is_sure else None
        if scope.is_data:
            self._literals.append(token)
        if after.text in ("==", "!=", "in", "not") and after.kind != "string":
            label = None
        elif (after.sign in (":", "=") and before.sign != "=") or scope.bracket == "subscript":
            scope.target = own or scope.target
            label = label and label.doubted if scope.bracket or scope.length == 1 else label
        elif scope.items == 0 and BY_NAME.fullmatch(scope.callee):
            label = label and label.doubted
        elif re.fullmatch(r"-\w", token.text):
            label = None
        found = secret_in(self._text, token.start, token.end, label)
        if scope.bracket == "[":
            if token.text in ("login", *scope.login_options):
                own = SecretName(token.text)  # ["wandb", "login", ...], ["curl", "-u", ...]
            scope.login_options = LOGIN_OPTIONS.get(token.text, scope.login_options)
        elif scope.callee == "input":
            own = _surest(*map(label_of, re.findall(r"\w+", token.text)))
        if own and after.sign in (",", ")") and not found:
            scope.subject = own
        return found

    def _word(self, token: Token, before: Token, after: Token) -> list[Secret]:
        scope, word = self._scopes[-1], token.text
        own, starts_a_line = label_of(word), before is _NOTHING or before.sign == "\n"
        if own and scope.bracket == "subscript" and not own.compared.is_sure:
            own = None  # `state[key]` is no key
        if before.sign != ".":
            scope.length += 1
            scope.target = own or scope.target
        elif own or (scope.target and "token" in scope.target.name.lower()):
            scope.target = own
        if before.text == "def":
            self._function = own and own.nearby
        elif word == "return":
            scope.value = self._function
        elif word in ("match", "case") and starts_a_line and after.sign not in _USES:
            self._match_or_case(word, token.start - before.end)
        elif word == "in" and scope.keyword == "for":
            loop = scope.target and scope.target.compared
            scope.value, scope.keyword, scope.target = _surest(loop, scope.value), "", None
        elif word in ("in", "is"):
            scope.compare(word)
        elif word in _CONNECTIVES:
            scope.keyword = {"if": "if", "for": "for", "else": ""}.get(word, scope.keyword)
            scope.target = None
        if word.isdigit() and before.sign != "." and scope.bracket != "subscript":
            self._literals += [token] * scope.is_data
            return self._covered(token, scope.label)
        if not (label := scope.label) or scope.bracket == "subscript":
            return []
        # `TOKEN=a1b2c3d4e5f6`, from a shell, is valid Python too.
        is_bare = before.sign in ("=", ":") and word.isalnum() and not word.isalpha()
        return secret_in(self._text, token.start, token.end, label.doubted if is_bare else None)

    def _match_or_case(self, word: str, indent: int) -> None:
        while self._matched and self._matched[-1][0] >= indent:
            self._matched.pop()
        scope = self._scopes[-1]
        if word == "match":
            scope.keyword = word
            self._matched.append((indent, None))
        elif self._matched:
            scope.compares, scope.operand = word, self._matched[-1][1]

    def _sign(self, sign: str, before: Token, after: Token) -> None:
        scope, literals = self._scopes[-1], len(self._literals)
        if sign in ("==", "!=") or (sign == "," and scope.compares):
            scope.compare(sign)
        elif sign in ("\n", ";"):
            self._scopes[-1] = _Scope(scope.bracket, first_literal=literals)
        elif sign in ("(", "[", "{"):
            self._scopes.append(opened := _opened(sign, before, scope))
            opened.first_literal = literals
        elif sign in (")", "]", "}") and len(self._scopes) > 1:
            self._scopes.pop()
            _close(scope, self._scopes[-1], after)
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
            self._scopes[-1] = _Scope(first_literal=literals)  # a body on the same line


def _ends_clause(token: Token, scope: _Scope) -> bool:
    if token.text == ",":
        return scope.compares not in ("case", scope.callee or None)
    return token.text in (*_CONNECTIVES, "\n", ";", ":", "=", ":=", ")", "]", "}")


def _close(scope: _Scope, outer: _Scope, after: Token) -> None:
    """Brackets stand for the name in them: `env["TOKEN"]`, `getenv("TOKEN")`, `str(token)`."""
    is_lookup = BY_NAME.fullmatch(scope.callee)
    if is_lookup and after.text == "or":
        outer.value = _surest(scope.subject, outer.value)
    elif scope.callee in ("input", "getpass"):
        asked_for = scope.subject if scope.callee == "input" else SecretName(scope.callee)
        outer.operand = _surest(outer.operand, asked_for)
    elif is_lookup or scope.callee in WRAPS:
        outer.operand = _surest(outer.operand, scope.subject if is_lookup else scope.target)
    elif scope.callee or scope.bracket == "{":
        return
    elif after.text in ("=", ":", "in"):
        outer.target = scope.target or outer.target
    else:
        outer.operand = _surest(outer.operand, scope.target)


def _ends_expression(before: Token, token: Token) -> bool:
    if token.kind == "string":
        return False
    if token.kind == "word":
        return before.kind != "" and before.sign not in (".", "+")
    return token.text not in ("(", "[", "{", ".", "+")


def _opened(bracket: str, before: Token, outer: _Scope) -> _Scope:
    label = outer.label
    is_keyword = iskeyword(before.text) or before.text in (outer.keyword, outer.compares)
    follows_a_value = (before.kind == "word" and not is_keyword) or before.sign in (")", "]")
    if not follows_a_value or bracket == "{":
        return _Scope(bracket, "", label, label)
    if bracket == "[":
        return _Scope("subscript")
    callee = before.text
    if COMPARES.fullmatch(callee):
        return _Scope(bracket, callee, compares=callee)
    label = label_of_arguments(callee, label, outer.target)
    return _Scope(bracket, callee, label, label)


def _named_by(item: Token, scope: _Scope) -> SecretName | None:
    """For what follows a name in a string: `getenv("TOKEN", ...)` and `["--token", ...]`."""
    label = scope.subject
    if not label or item.kind != "string" or item.text != label.name or scope.length > 1:
        return None
    is_column = label.name.islower() and (label.compared != label or scope.bracket == "[")
    is_setting = label.name.startswith("-") or BY_NAME.fullmatch(scope.callee)
    return _surest(label if is_setting or not is_column else label.nearby, scope.inherited)


def _assigned(name: Token, scope: _Scope) -> SecretName | None:
    if scope.callee in ("", "dict"):
        return _surest(scope.target, scope.value)
    if name.text in _VALUE_KEYWORDS:
        return _surest(scope.subject, scope.inherited)
    if scope.target and scope.inherited and scope.inherited.is_sure and name.text == "key":
        return scope.inherited  # login(key=...)
    # Other keywords, such as `help`, are about the secret.
    return _surest(scope.target, scope.inherited and scope.inherited.doubted)


def _surest(*labels: SecretName | None) -> SecretName | None:
    return max(filter(None, labels), key=lambda label: label.level, default=None)
