"""Which names suggest a secret, and which values can be one."""

import re
from collections.abc import Iterable
from enum import IntEnum
from functools import lru_cache
from typing import NamedTuple

STEMS = "token|secret|pass|pw|key|auth|cred|cookie|sig|hook|salt|bearer|jwt|_pat"
"""Every secret-like name holds one of these."""
LONGEST_NAME = 100
SCHEME = r"(?:(?:Bearer|Basic|[Tt]oken|Api-?Key|Digest) +)?"
"""What an authorization header puts before its secret."""
LOGIN_OPTIONS = {"curl": ("-u", "--user"), "sshpass": ("-p",), "login": ("-p",)}
"""After one of these words in a command, these options take a secret."""

_STEM = re.compile(STEMS, re.IGNORECASE)
_NAME = re.compile(rf"\+*[\w.-]{{1,{LONGEST_NAME}}}")
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
ISSUER = (
    "api|access|secret|private|account|auth|licen[cs]e|master|signing|encryption|ssh|app|client"
    "|service|subscription|deploy|admin|bot|refresh|bearer|hf|hub|huggingface|wandb|openai"
    "|anthropic|aws|azure|github|gh|gitlab|slack|stripe|kaggle|comet|neptune"
)
# These four are matched against a name's words, in lower case and joined by underscores.
_CREDENTIAL = re.compile(
    r"(secrets?|passw(or)?ds?|passphrase|passcode|credentials?|authorization|cookies?|webhooks?"
    rf"|({ISSUER})_?(keys?|tokens?))(_|$)"
    r"|(token|(^|_)((db|user|root|admin)?(pass|pwd?)|o?auth|creds|bearer|jwt)|(github|gh|gitlab)_pat)"
    r"($|_(value|str|string|prod|production|dev|test|staging|read|write|old|new|backup)(_|$))"
)
_ABOUT_A_CREDENTIAL = re.compile(
    r"_(file|filename|path|dir|sock|name|type|len|length|size|count|env|var|prompt|field|method"
    r"|mode|format|pattern|timeout|expiry|limit|required|enabled|endpoint|host|port|helper)$"
)
_OF_A_MODEL = re.compile(
    r"(^|_)(bos|eos|eot|pad|padding|unk|sep|cls|class|mask|blank|start|end|stop|next|last|first"
    r"|prev|current|new|special|image|video|audio|placeholder|delimiter|input|output|target|per"
    r"|max|min|num|n|forward|backward|single|second|one|two|low|high|band)_(token|pass)$"
)
_DOUBTFUL = re.compile(
    r"(^|_)(keys?|tokens?|o?auth|pass|pwd?|sig|signature|hooks?|salt|bearer|jwt|pat)(_|$)"
)
# One of these words, in an ambiguous name or in its value, shows that it names a program's data.
_OF_DATA = re.compile(
    r"(^|_)(loss|acc|accuracy|metric|score|reward|label|target|input|output|logit|feature|image"
    r"|text|token(?=s)|mask|weight|bias|grad|param|state|model|module|layer|encoder|decoder|hidden"
    r"|attention|attn|embedding|optimizer|lr|epoch|step|batch|train|val|valid|validation|eval|data"
    r"|dataset|sort|cache|index|id|name|value|column|config|size|shape|d?type|device|hook"
    r"|tensor|graph|node|dict|meta|metadata|format|prefix|fn|mode|min|max|mean)s?(_|$)"
)
# These show it only as a value's first word: `conv1` is data, but `STAGE_KEY` may be a secret.
_OF_A_NETWORK = re.compile(
    r"(exp_avg|running|momentum|timestamp|conv|norm|linear|dense|proj|block|stage|head|pool|resnet"
    r"|b?float|u?int|cuda|rank|fold|cifar|rouge|bleu|recall|precision)s?(_|$)"
)
_NAME_OR_PHRASE = re.compile(r".{1,5}|[\d.,e+-]+\w{0,2}|.*[\s/{].*|.*\.[a-z]+", re.DOTALL)
_PLACEHOLDER = re.compile(r"\$?\{[^{}]*\}|\$[A-Z_][A-Z_\d]*\b|%(?:\(\w+\))?[sr]")
_NO_SECRET = re.compile(
    r"(?i:true|false|none|null|yes|no|on|off|bearer|basic|token)|<masked>.*|--.*"
    r"|\d{1,3}|\d+(\.\d+)+[a-z]{0,2}|\W{1,2}|\*+|\.\.\."
    r"|<[|/]?[a-z_]+(_\d+)?\|?>|<0x\w\w>|\[([A-Z]+|unused\d+)\]"  # a vocabulary's special tokens
    r"|(~|\.\.?|/home|/Users)/\S*|/[\w./-]*\.[a-z]{2,4}",  # where a secret is kept
    re.DOTALL,
)
_RUN = re.compile(r"[A-Za-z\d]{8,}")
_WORDLIKE = re.compile(
    r"([A-Za-z]{1,23}|[a-z]{0,15}([A-Z]{1,5}[a-z]{2,15})+[A-Z]{0,5})(\d{1,4}[A-Za-z]{0,2})?"
)
# Enough under a name such as `MY_KEY`.
_MIXED = re.compile(r"(?=.*\d)(?=.*[A-Za-z])[^\s_./]{8,}")
_UNLIKE_A_WORD = re.compile(r"[\d!@$%^&*]|\w-\w|(?i:\wsecret|secret\w\w)")
_SCHEME = re.compile(rf"\s*{SCHEME}")


class Covers(IntEnum):
    """Which values a name makes secret. Each level includes those before it."""

    RANDOM = 0
    UNLIKE_WORDS = 1
    """Also `hunter2`, but not `variance` or `conv1`."""
    UNLIKE_DATA = 2
    """Also `swordfish`, but not `val_loss`, a number, a path or a phrase."""
    ALL = 3


class SecretName(NamedTuple):
    """A secret-like name."""

    name: str
    level: Covers = Covers.ALL

    @property
    def is_sure(self) -> bool:
        return self.level == Covers.ALL

    @property
    def doubted(self) -> "SecretName":
        return SecretName(self.name, Covers.RANDOM)

    @property
    def sparing_words(self) -> "SecretName":
        return SecretName(self.name, min(self.level, Covers.UNLIKE_WORDS))

    @property
    def nearby(self) -> "SecretName":
        """For a value that only stands near the name, as in a sentence."""
        return self.sparing_words if self.is_sure and not self.is_everyday else self.doubted

    @property
    def compared(self) -> "SecretName":
        """Programs compare and loop over a vocabulary's tokens and a dictionary's keys."""
        is_evident = self.is_sure and (self.name.isupper() or not self.is_everyday)
        return self if is_evident else self.sparing_words

    @property
    def is_everyday(self) -> bool:
        """Whether sentences and models use the word too."""
        return self.name.rpartition(".")[2].lower() in ("token", "pass", "auth", "credentials")

    def covers(self, value: str) -> bool:
        if not value or _NO_SECRET.fullmatch(value):
            return False
        rest, placeholders = _PLACEHOLDER.subn("", value)
        if placeholders and not any(map(str.isalnum, rest)):
            return False
        if self.name.upper() == "PWD" and value.startswith("/"):
            return False
        needed = Covers.UNLIKE_WORDS if _UNLIKE_A_WORD.search(value) else Covers.UNLIKE_DATA
        if self.level >= needed and not _is_data(value):
            return True
        is_constant = self.name.isupper() and not _ABOUT_A_CREDENTIAL.search(self.name.lower())
        return self.is_sure or looks_random(value) or bool(is_constant and _MIXED.fullmatch(value))


class Secret(NamedTuple):
    start: int
    end: int
    what: str
    """Its name, or its kind, for the note on what was masked."""


def label_of(name: str) -> SecretName | None:
    return _label_of(name) if _NAME.fullmatch(name) and _STEM.search(name) else None


@lru_cache(maxsize=4096)
def _label_of(name: str) -> SecretName | None:
    words = _words(name)
    is_ordinary = _ABOUT_A_CREDENTIAL.search(words) or _OF_A_MODEL.search(words)
    if _CREDENTIAL.search(words):
        return SecretName(name, Covers.RANDOM if is_ordinary else Covers.ALL)
    level = Covers.RANDOM if is_ordinary or _OF_DATA.search(words) else Covers.UNLIKE_DATA
    return SecretName(name, level) if _DOUBTFUL.search(words) else None


def _words(text: str) -> str:
    return "_".join(_WORD.findall(text)).lower()


def _is_data(value: str) -> bool:
    words = _words(value)
    return bool(
        _NAME_OR_PHRASE.fullmatch(value) or _OF_DATA.search(words) or _OF_A_NETWORK.match(words)
    )


def looks_random(value: str) -> bool:
    """Unlike `val_loss` or `layer1.conv2d.weight`, it is not made of words."""
    if len(value) < 12 or len(value.split(maxsplit=1)) > 1:
        return False
    return any(not _WORDLIKE.fullmatch(run) for run in _RUN.findall(value))


def secret_in(text: str, start: int, end: int, label: SecretName | None) -> list[Secret]:
    """That stretch, less blanks and a leading `Bearer`, if the label makes a secret of it."""
    if not label or not (scheme := _SCHEME.match(text, start, end)):
        return []
    start = scheme.end()
    value = text[start:end].rstrip()
    return [Secret(start, start + len(value), label.name)] if label.covers(value) else []


def shifted(secrets: Iterable[Secret], offset: int) -> list[Secret]:
    """Those of a part of a text, placed in the whole."""
    return [Secret(offset + start, offset + end, what) for start, end, what in secrets]
