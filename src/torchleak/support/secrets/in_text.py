"""Secrets in text of unknown syntax: errors, logs, command lines, YAML, INI, .env and shell."""

import re
from collections.abc import Iterator

from torchleak.support.secrets.in_python import PythonReader
from torchleak.support.secrets.names import (
    LONGEST_NAME,
    STEMS,
    Secret,
    SecretName,
    label_of,
    secret_in,
)

_SHAPES = {
    "a login in a URL": r"""://(?!git@)(?P<value>[^\s/@:"]*:(?!\d+/)[^\s/"]+|[^\s/@"']+"""
    r"""|[^\s/@:"']*:(?!\d+/)[^\s@"']{1,128})@""",
    "a login for curl": r"""\bcurl [^\n]{0,200}?(?:-u|--user) +["']?(?P<value>[^\s"']+)""",
    "a login": r"""(?:\bwandb login|\blogin [^\s"']{1,100}\s+password) +(?P<value>[^\s"']+)""",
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
        (?P<paired>["']?,?\s{{1,40}}["']?value["']?:)  # name: TOKEN, then value: ...
        |(?:[ ]?["']\]?)?(?::[ ]\w[\w\[\]|]{{0,30}}(?=[ ]=[ ]))?[ \t]{{0,40}}
            (?P<sign>[:?]?=(?!=)|:-|:(?=[\s"'\[{{])|(?<=["']):|(?<=(?i:word)):(?!:))
        |(?P<tag>>)(?=[^<>\n]{{1,200}}</)
        |(?P<comma>["'],)(?=[ ]?["'])
        |(?:[ ]is)?(?=[ ])
    )[ \t]*(?:\\\r?\n[ \t]*|(?<=:[ ])&\w{{1,80}}[ ])?  # a continued line, or YAML's anchor
    """,
    re.VERBOSE,
)
_WORD = re.compile(r"""(?:(?:Bearer|Basic|token) +)?[^\s"'&;]*""")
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
            yield from secret_in(text, *match.span("value"), SecretName(what, True))
    for section in _SECTION.finditer(text):
        for setting in _SETTING.finditer(text, *section.span("body")):
            yield from secret_in(text, *setting.span("value"), label_of(section["name"]))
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
    label = label_of(match["name"])
    if not label or match["sign"] or match["paired"] or match["tag"] or label.name[:2] == "--":
        return label
    if match["comma"]:
        return label if label.name.isupper() else label.doubted
    before = match.string[max(0, match.start() - 7) : match.start()]
    return label if before.endswith(("ENV ", "setenv ")) else label.doubted


def _is_python(match: re.Match[str], *, is_setting: bool) -> bool:
    text, start = match.string, match.end()
    line = text[start : start + _JUDGED].partition("\n")[0]
    if is_setting and re.fullmatch(r"""[^\s"'\[{]+[^\s"'(\[]\s*""", line):
        return False  # a password may hold parentheses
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
    first = word[0].rstrip(",.)}]")
    is_spaced = match[0].endswith((" ", "\t"))
    if label.is_everyday and first.replace("_", "").isalpha() and len(first) < 12:
        is_statement = indent and match["sign"] == "="
        goes_on = re.match(r" +\w", text[word.end() : word.end() + 2])
        is_prose = is_spaced and (indent is None or is_statement or goes_on)
        if is_prose or word[0].endswith((",", ")")):
            return []  # "bad token: expected a name", or `model(token=token)`
    is_option = label.name[:2] == "--" or text[match.start() - 1 : match.start()] in ("?", "&")
    is_variable = label.name.isupper() and match[0].endswith("=")
    line = re.split(r"\n| #", text[start : start + _JUDGED])[0]
    is_setting = indent == 0 or (indent and match["sign"] == ":")
    if not (label.is_sure or is_option or is_variable or (is_setting and line.strip() == first)):
        label = label.doubted  # code in a traceback, as in `sorted(runs, key=lambda run: ...)`
    if not label.covers(first.rpartition(" ")[2]):
        return []
    is_cookie = label.name.lower().endswith("cookie") and match["sign"] == ":"
    is_whole_line = label.is_sure and ((indent is not None and is_spaced) or is_cookie)
    value = (_ELEMENT if match["tag"] else _LINE if is_whole_line else _WORD).match(text, start)
    if indent is not None and not is_spaced:
        value = re.compile(r"\S*").match(text, start)  # in .env, `&` and `;` end nothing
    end = start + len(value[0].rstrip(",)}" if indent is None else "")) if value else start
    return secret_in(text, start, end, SecretName(label.name, True))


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
