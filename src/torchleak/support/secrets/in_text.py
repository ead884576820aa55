"""Secrets in text of unknown syntax: errors, logs, command lines, YAML, INI, .env and shell."""

import re
from collections.abc import Iterator

from torchleak.support.secrets.in_python import PythonReader
from torchleak.support.secrets.names import (
    ISSUER,
    LONGEST_NAME,
    SCHEME,
    STEMS,
    Secret,
    SecretName,
    label_of,
    looks_random,
    secret_in,
    shifted,
)
from torchleak.support.secrets.tokens import tokens

_NEXT_WORD = r"""(?: +["']?|["'], ?["'])"""  # in a shell, or in a printed list
_SHAPES = {
    "a login in a URL": r"""://(?!git@)(?P<value>[^\s/@:"]*:(?!\d+/)[^\s/"]+|[^\s/@"']+"""
    r"""|[^\s/@:"']*:(?!\d+/)[^\s@"']{1,128})@""",
    "a login for curl": rf"""\bcurl{_NEXT_WORD}[^\n]{{0,200}}?(?:-u|--user){_NEXT_WORD}"""
    r"""(?P<value>[^\s"']+)""",
    "a login": r"""(?:\bwandb login(?: --\w+)*|\blogin [^\s"']{1,100}\s+password)"""
    r""" +(?P<value>[^\s"']+)""",
    "a password option": rf"""\b(?:(?:sshpass|docker{_NEXT_WORD}login\b[^\n|;&]{{0,100}}?)"""
    rf"""{_NEXT_WORD}-p{_NEXT_WORD}"""
    r"""|mysql\w{0,5}\b[^\n|;&]{0,100}? -p["']?)(?P<value>[^\s"']+)""",
    "a webhook": r"(?:hooks\.(?:slack|zapier)\.com/\w+/|discord(?:app)?\.com/api/webhooks/"
    r"|\.office\.com/webhook\w*/|api\.telegram\.org/bot|hc-ping\.com/)(?P<value>[\w/:@-]{8,})",
    "an authorization header": r"\bBearer +(?P<value>[\w.~+/=-]{12,})",
    "a private key": r"(?s)-----BEGIN [A-Z ]*PRIVATE KEY[A-Z ]*-----(?P<value>.+?)(?=-----END|\Z)",
    "an access token": r"(?<![\w-])(?P<value>(?:hf|gh[pousr]|npm)_[A-Za-z0-9]{20,}"
    r"|(?:github_pat_|glpat-|pypi-Ag|wandb_v1_|xox[abeprs]-|AIza|[sr]k_live_)[\w-]{16,}"
    r"|sk-[\w-]{20,}|(?:AKIA|ASIA)[A-Z0-9]{16}|eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]*)",
}
_NAMED = re.compile(
    rf"""(?<![\w.-])(?=[\w.-]{{0,64}}?(?i:{STEMS}))(?P<name>[\w.-]{{1,{LONGEST_NAME}}})(?:
        (?P<paired>["']?,?\s{{1,40}}["']?value["']?[:=])  # name: TOKEN, then value: ...
        |(?P<wrapped>":\r?\n(?=[ ]{{0,40}}"[^\n:]{{1,200}}"(?!:)))  # JSON's value, a line below
        |(?:[ ]?["']\]?)?(?::[ ]\w[\w\[\]|]{{0,30}}(?=[ ]=[ ]))?[ \t]{{0,40}}
            (?P<sign>=>|[:?]?=(?!=)|%3D|:-|:(?=[\s"'\[{{])|(?<=["']):|(?<=(?i:word)):(?!:))
        |(?P<tag>>)(?=[^<>\n]{{1,200}}</)
        |(?P<comma>["'],\s{{0,40}}(?=b?["'])|\r?\n[ ]{{0,40}}-[ ])  # the next item of a list
        |(?::(?=\w)|[ ](?:is|was|provided|given):?(?=[ ])|[ ][=!]=)
        |(?P<column>[ ]{{1,80}}(?:[|│]|\.{{4,80}}))
        |(?=[ \t])
    )[ \t]*(?:\\\r?\n[ \t]*|(?<=:[ ])[&!]!?\w{{1,80}}[ ])?  # a continued line; YAML's anchor or tag
    """,
    re.VERBOSE,
)
_ISSUED = re.compile(rf"(?i)\b(?:{ISSUER}) $")
_SETS_A_VARIABLE = re.compile(r"(?:ENV|%env|set_?env|setx|set -\w+|configure set|git config) $")
# `&` and `;` end a value only before another setting or command.
_SEPARATED = r"[\w.-]{1,40}(?: [A-Z]\w{1,20})?=|[\s&]|$"
_WORD = re.compile(rf"""{SCHEME}(?:[^\s"'&;]|[&;](?!{_SEPARATED}))*""")
_CODE_LINE = re.compile(rf"""(?m)^(?=.*["'])(?=.*(?i:{STEMS}|login))(?=.*(?:[ =!]= |==|\w\()).*""")
_UNCLOSED = re.compile(r""""(?:[^"\\\n]|\\.)*\\?\n|'[^'\n]*\n""")
_LINE = re.compile(r"[^\n]*?(?= #|\n|\Z)")
_ELEMENT = re.compile(r"[^<]*")
_LITERAL = re.compile(r"""[bruf]{0,2}["']|[(\[{]""")
_QUOTED = re.compile(r"""(?s)(?:"(?:[^"\\]|\\.)*"|'(?!'')(?:[^']|'')*')(?=[ \t]*(?:[,}#\r\n]|$))""")
_CODE = re.compile(r"[A-Za-z_][\w.]*[(\[](?:.*[)\]]|\s*$)|(?:self|args|cfg|config|opts?|os)\.\w")
_BARE_LIST = re.compile(r"""\[[^\]\["'\n]{1,4096}\]""")
_BLOCK_START = re.compile(r"(?:[|>][+-]?)?[ \t\r]*\n")
_BLOCK_LINE = re.compile(r"""([ \t]*)(- )?(?:[\w.-]+:(?: +|$))?["']?([^\n]*)\n?""", re.MULTILINE)
_SECTION = re.compile(r"(?m)^\[(?P<name>(?i:secret|password|credential)s)\]\s(?P<body>[^\[]*)")
_SETTING = re.compile(r"""(?m)^[\w.-]+ *= *["']?(?P<value>[^\n"']*)""")
_ESCAPE = re.compile(r"""\\[\\n"']""")
# Each is as long as its escape, so that positions hold.
_UNESCAPED = {"\\n": " \n", '\\"': ' "', "\\'": " '", "\\\\": "\\\\"}
# A value is judged by its beginning, or a line of many names would be scanned once for each.
_JUDGED = 256


def unescaped(text: str) -> str:
    """What is inside a string, with the line breaks and quotes that its escapes stand for."""
    return _ESCAPE.sub(lambda escape: _UNESCAPED[escape[0]], text)


def secrets_in_text(text: str) -> Iterator[Secret]:
    for what, pattern in _SHAPES.items():
        for match in re.finditer(pattern, text):
            yield from secret_in(text, *match.span("value"), SecretName(what))
    for section in _SECTION.finditer(text):
        for setting in _SETTING.finditer(text, *section.span("body")):
            yield from secret_in(text, *setting.span("value"), label_of(section["name"]))
    for code in _CODE_LINE.finditer(text):
        yield from shifted(_in_line_of_code(code[0]), code.start())
    yield from _named_values(text)


def _in_line_of_code(line: str) -> Iterator[Secret]:
    """A traceback shows code as it is, and a notebook keeps it in strings."""
    yield from PythonReader(line).secrets()
    for token in tokens(line):
        if token.kind == "string" and _CODE_LINE.search(inside := unescaped(token.text)):
            yield from shifted(PythonReader(inside).secrets(), token.start)


def _named_values(text: str) -> Iterator[Secret]:
    python, done = PythonReader(text), 0
    for match in _NAMED.finditer(text):
        if match.start() < done or not (label := _label(match)):
            continue
        start = match.end()
        indent = _indent(match)
        if _is_python(match, is_setting=indent == 0 and not label.is_everyday):
            if (quoted := _QUOTED.match(text, start)) and "\n" in quoted[0]:
                for line in re.compile(r"\S.*").finditer(text, start + 1, quoted.end() - 1):
                    yield from secret_in(text, *line.span(), label)
                done = quoted.end()
                continue
            if indent is not None and (unclosed := _UNCLOSED.match(text, start)):
                found, done = _block(text, unclosed.end(), indent, label)
                yield from [*secret_in(text, start + 1, unclosed.end(), label), *found]
                continue
            found = list(python.secrets(start, label)) if start >= python.position else []
            yield from found or _bare_list(text, start, label)
            continue
        if indent is not None and (block := _BLOCK_START.match(text, start)):
            found, done = _block(text, block.end(), indent, label)
        elif found := _bare_value(match, label, indent):
            done = found[0].end
            if indent is not None and match["sign"] == ":" and text.startswith("\n", done):
                more, done = _block(text, done + 1, indent, label)  # YAML folds these lines in
                found += more
        yield from found


def _label(match: re.Match[str]) -> SecretName | None:
    name, text = match["name"], match.string
    before = text[max(0, match.start() - 16) : match.start()]
    if (issuer := _ISSUED.search(before)) and name.lower() in ("key", "token"):
        label: SecretName | None = SecretName(issuer[0] + name)
    else:
        label = label_of(name)
    if not label or any(match.group("sign", "paired", "wrapped", "tag")) or name[:2] == "--":
        return label
    if match["comma"]:
        return label if name.isupper() and "," in match["comma"] else label.nearby
    if before.endswith("/"):
        return label.doubted  # a path, or the user in a URL
    is_quoted = re.match(r"""["']\w""", text[match.end() : match.end() + 2])
    is_named = (is_quoted or match["column"]) and label.is_sure and not label.is_everyday
    return label if is_named or _SETS_A_VARIABLE.search(before) else label.nearby


def _is_python(match: re.Match[str], *, is_setting: bool) -> bool:
    text, start = match.string, match.end()
    line = text[start : start + _JUDGED].partition("\n")[0]
    if is_setting and re.fullmatch(r"""[^\s"'\[{]+[^\s"'(\[]\s*""", line):
        return False  # a password may hold parentheses
    is_tight = match[0] == f"{match['name']}="
    after_a_word = re.fullmatch(r"[^\s,(] ", text[max(0, match.start() - 2) : match.start()])
    if is_tight and after_a_word and not re.match(r"""\S{0,40}?["']|[(\[{]\s*$""", line):
        return False  # a log's `user=ann password=pa(ss)`
    if _LITERAL.match(text, start):
        # In `print("token: ", x)`, the quote closes a string.
        return not re.match(r"""["'](?:[,)]\s|\)?$| [+%])""", text[start : start + 3])
    is_shell = match["name"].isupper() and match[0].endswith("=")
    return not is_shell and bool(_CODE.match(line))


def _indent(match: re.Match[str]) -> int | None:
    """None unless the name begins a line and is assigned to, as in a file of settings."""
    before = match.string[max(0, match.start() - _JUDGED) : match.start()]
    line = before.rpartition("\n")[2]
    return len(line) if match["sign"] and not line.strip(" \t-") else None


def _bare_value(match: re.Match[str], label: SecretName, indent: int | None) -> list[Secret]:
    text, start = match.string, match.end()
    if not (word := _WORD.match(text, start, start + _JUDGED)):
        return []
    first = word[0].rstrip(",.)}]`")
    is_spaced = match[0].endswith((" ", "\t"))
    if word[0].endswith((",", ")")) and match["sign"] == "=" and _is_argument(match, first):
        return []
    is_spoken = " " in label.name  # "API key"
    if (label.is_everyday or is_spoken) and first.replace("_", "").isalpha() and len(first) < 12:
        is_statement = indent and match["sign"] == "="
        goes_on = re.match(r" \w", text[word.end() : word.end() + 2]) or word[0].endswith(",")
        if is_spaced and (goes_on or is_statement or (indent is None and not is_spoken)):
            return []  # "bad token: expected a name"
    is_option = label.name[:2] == "--" or text[match.start() - 1 : match.start()] in ("?", "&")
    is_variable = label.name.isupper() and match[0].endswith("=")
    line = re.split(r"\n| #", text[start : start + _JUDGED])[0]
    is_setting = indent == 0 or (indent and match["sign"] == ":")
    if not (label.is_sure or is_option or is_variable or (is_setting and line.strip() == first)):
        # It may be code in a traceback, as in `sorted(runs, key=lambda run: ...)`.
        label = label.doubted if is_spaced and match["sign"] == "=" else label.sparing_words
    if not label.covers(first.rpartition(" ")[2]):
        return []
    is_cookie = label.name.lower().endswith("cookie") and match["sign"] == ":"
    is_whole_line = label.is_sure and ((indent is not None and is_spaced) or is_cookie)
    value = (_ELEMENT if match["tag"] else _LINE if is_whole_line else _WORD).match(text, start)
    if indent is not None and not is_spaced:
        value = re.compile(r"\S*").match(text, start)  # in .env, `&` and `;` end nothing
    ends = ",)}`" if label.is_sure else ",)}`."
    end = start + len(value[0].rstrip(ends if indent is None else "")) if value else start
    return secret_in(text, start, end, SecretName(label.name))


def _is_argument(match: re.Match[str], value: str) -> bool:
    """Whether it passes a variable on, as in `login(token=hf_token)`."""
    name = match["name"].lower()
    is_alike = value.lower() == name or value.lower().endswith((f"_{name}", f".{name}"))
    return is_alike and value.replace(".", "").isidentifier() and not looks_random(value)


def _bare_list(text: str, start: int, label: SecretName) -> Iterator[Secret]:
    """YAML's `[one, two]`."""
    if (items := _BARE_LIST.match(text, start)) and label.covers(items[0].replace(" ", "")):
        for item in re.compile(r"[^,]+").finditer(text, start + 1, items.end() - 1):
            yield from secret_in(text, *item.span(), label)


def _block(text: str, start: int, indent: int, label: SecretName) -> tuple[list[Secret], int]:
    """The values in YAML's indented block, and its end."""
    found: list[Secret] = []
    while start < len(text) and (line := _BLOCK_LINE.match(text, start)):
        if line[0].strip() and len(line[1]) + len(line[2] or "") <= indent:
            break
        if not label.is_sure and line.start(3) > max(line.end(1), line.end(2)):
            break  # the names in a mapping may tell more than this one
        value = line[3].rstrip("\"' \r")
        is_prose = label.is_everyday and value.count(" ") > 1  # a docstring's list of arguments
        end = line.start(3) + len(value)
        found += secret_in(text, line.start(3), end, None if is_prose else label)
        start = line.end()
    return found, start
