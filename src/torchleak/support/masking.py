"""Takes credentials and home folders out of what is stored, or is made to be shared."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import unquote

MASKED = "<masked>"

_STEMS = "token|secret|pass|pwd|key|auth|credential|cookie|sig"
_NAME = rf"(?<![\w.-])(?=[\w.-]{{0,64}}?(?:{_STEMS}))(?P<name>[\w.-]{{1,80}})"
# Matched against a name's words, in lower case and joined by underscores.
_CREDENTIAL = re.compile(
    r"(token|secret|passw(or)?d|passphrase|credentials?|authorization|cookie"
    r"|(api|access|secret|private|account|auth|licen[cs]e|wandb)_?key)(_id|_value|_?\d+)?$"
    r"|(^|_)(pass|pwd|auth)$"
)
_ORDINARY = re.compile(
    r"(^|_)(bos|eos|pad|unk|sep|cls|mask|start|end|stop|next|last|first|special|image|per|max|min"
    r"|num|forward|backward|single|second)_(token|pass)(_id|_value|_?\d+)?$|token_id$"
)
# These name dictionary keys as often as credentials, so the value decides.
_AMBIGUOUS = re.compile(r"(^|_)(key|sig|signature)$")
_RANDOM = re.compile(r"(?=.*\d)(?=.*[A-Za-z])[\w+/=%-]{12,}")

_SCHEME = r"(?:(?:Bearer|Basic|token) +)?"
_QUOTED = (
    rf"""[bruf]{{0,2}}(?P<quote>["']){_SCHEME}(?P<value>(?:\\.|(?!(?P=quote))[^\\\n]){{1,4096}})"""
)
_IN_CODE = (
    # token = "x", "token": "x", token: str = "x" and environ["TOKEN"] = "x"
    rf"""{_NAME}(?=["']?\]?(?:: *\w[\w\[\]| ]{{0,30}})? *(?::|==?) *{_QUOTED})""",
    # getenv("TOKEN", "x"), ["--token", "x"] and add_argument("--token", default="x")
    rf"""(?<=["'])(?=--|(?-i:[A-Z_]+["'])){_NAME}"""
    rf"""(?=["'],\s*(?:[^()]{{0,200}}?default *= *)?{_QUOTED})""",
)
_IN_TEXT = (
    rf"""{_NAME}(?=(?:=|: +){_SCHEME}(?P<value>[^\s"'&;]{{1,4096}}))""",
    rf"""(?=--){_NAME}(?= +["']?(?P<value>(?!--)[^\s"']{{1,4096}}))""",
)
_UNNAMED = {
    "a login in a URL": r"(?<=://)(?!git@)(?P<value>[^\s/@:]*:(?!\d+/)[^\s/]+|[^\s/@]+)@",
    "an authorization header": r"\bBearer +(?P<value>[\w.~+/=-]{12,})",
    "a private key": r"(?s)-----BEGIN [A-Z ]*PRIVATE KEY-----(?P<value>.+?)(?=-----END|\Z)",
    "an access token": r"(?<![\w-])(?P<value>(?:hf|gh[pousr]|npm)_[A-Za-z0-9]{20,}"
    r"|(?:github_pat_|glpat-|pypi-Ag|wandb_v1_|xox[abeprs]-|AIza|[sr]k_live_)[\w-]{16,}"
    r"|sk-[\w-]{20,}|(?:AKIA|ASIA)[A-Z0-9]{16}|eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]*)",
}
_STRING_OR_COMMENT = re.compile(
    r"""(?s:\"\"\".*?\"\"\"|'''.*?''')|"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*'|#.*"""
)
_NO_SECRET = re.compile(r"true|false|none|null|<masked>.*|--.*|\$?\{[^{}]*\}|%s", re.IGNORECASE)
_HOME = r"""[/\\](?:home|Users)[/\\]+[^/\\\s'"`:,;()<>\[\]]+"""
# Anything shorter, looked for everywhere, would match ordinary words and figures.
_SHORTEST_ECHO = 4


class Mask:
    """Knows a program's secrets from its arguments, its source and the environment.

    So it also finds them where they stand alone, as in the text of an error.
    """

    def __init__(self, arguments: Sequence[str] = (), source: str = "") -> None:
        self._hidden: dict[str, str] = {}
        self._echoes: list[tuple[str, str]] = []
        self._found: dict[str, None] = {}
        variables = os.environ.items()  # PWD, for one, names a folder and no password
        self.words([f"{name}={value}" for name, value in variables if not os.path.exists(value)])
        self.words(arguments)
        self.code(source)
        self._found.clear()
        echoes = {
            form: what
            for secret, what in self._hidden.items()
            for part in (secret, secret.partition(":")[2])  # a login's password
            for form in (part, unquote(part), repr(part)[1:-1])
            if len(form) >= _SHORTEST_ECHO
        }
        self._echoes = sorted(echoes.items(), key=lambda echo: -len(echo[0]))

    def words(self, words: Sequence[str]) -> list[str]:
        """A command line. A value is hidden whole, whatever spaces and quotes it holds."""
        masked = []
        for before, word in zip(["", *words], words, strict=False):
            name, _, value = word.partition("=")
            if before.startswith("-") and _is_credential(before, word):
                masked.append(self._hide(word, before))
            elif _is_credential(name, value):
                masked.append(f"{name}={self._hide(value, name)}")
            else:
                masked.append(self.text(word))
        return masked

    def text(self, text: str) -> str:
        return self._anywhere(self._named(text, (*_IN_CODE, *_IN_TEXT)))

    def data(self, value: Any) -> Any:
        """Every text in a value that is about to become JSON."""
        if isinstance(value, Mapping):
            return {key: self.data(item) for key, item in value.items()}
        if isinstance(value, (list, tuple)):
            return [self.data(item) for item in value]
        return self.text(value) if isinstance(value, str) else value

    def code(self, source: str) -> str:
        """In Python only a string or a comment holds a secret: `token=args.token` stays."""
        source = self._named(source, _IN_CODE)
        return self._anywhere(_STRING_OR_COMMENT.sub(lambda part: self.text(part[0]), source))

    def take_note(self) -> str:
        """A sentence on what was masked since the last call; empty if nothing was."""
        found, self._found = self._found, {}
        return f"Masked: {', '.join(found)}." if found else ""

    def _named(self, text: str, patterns: Iterable[str]) -> str:
        for pattern in patterns:
            matches = re.finditer(pattern, text, re.IGNORECASE)
            secrets = ((m, m["name"]) for m in matches if _is_credential(m["name"], m["value"]))
            text = self._without(text, secrets)
        return text

    def _without(self, text: str, secrets: Iterable[tuple[re.Match[str], str]]) -> str:
        parts, end = [], 0
        for match, what in secrets:
            if match.start() >= end:
                parts += [text[end : match.start("value")], self._hide(match["value"], what)]
                end = match.end("value")
        return "".join([*parts, text[end:]])

    def _anywhere(self, text: str) -> str:
        for what, pattern in _UNNAMED.items():
            matches = re.finditer(pattern, text)
            secrets = ((m, what) for m in matches if not _NO_SECRET.fullmatch(m["value"]))
            text = self._without(text, secrets)
        for secret, what in self._echoes:
            # A short one only as a word of its own, or `pass` would eat into `passed`.
            edges = (r"(?<![^\W_])", r"(?![^\W_])") if len(secret) < 8 else ("", "")
            text = self._replace(re.escape(secret).join(edges), MASKED, text, what)
        if len((home := Path.home()).parts) > 1:
            own = rf"(?<![\w.]){re.escape(str(home))}(?![\w-])"
            text = self._replace(own, "<home>", text, "a home folder")
        return self._replace(_HOME, "<home>", text, "a home folder")

    def _replace(self, pattern: str, label: str, text: str, what: str) -> str:
        text, count = re.subn(pattern, label, text)
        if count:
            self._found[what] = None
        return text

    def _hide(self, secret: str, what: str) -> str:
        self._hidden[secret] = what
        self._found[what] = None
        return MASKED


def _is_credential(name: str, value: str) -> bool:
    if not value or _NO_SECRET.fullmatch(value) or not re.fullmatch(r"\+*[\w.-]{1,80}", name):
        return False
    words = "_".join(re.findall(r"[A-Z]+(?![a-z])\d*|[A-Z]?[a-z\d]+", name)).lower()
    if _CREDENTIAL.search(words):
        return not _ORDINARY.search(words)
    return bool(_AMBIGUOUS.search(words) and _RANDOM.fullmatch(value))
