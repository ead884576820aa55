"""Names and links from files that anyone may have written, made safe to use."""

import hashlib
import re

# Lower case only, since two names must not collide on a file system that ignores case.
_PLAIN = re.compile(r"[a-z0-9][a-z0-9_.-]{0,63}")


def slug(name: str) -> str:
    """A file name that needs no quoting anywhere. Different names get different ones."""
    if _PLAIN.fullmatch(name):
        return name
    digest = hashlib.sha256(name.encode(errors="backslashreplace")).hexdigest()[:8]
    return "-".join([*re.findall("[a-z0-9_]+", name.lower()[:48]), digest])


def scenario_page(name: str) -> str:
    return f"scenarios/{slug(name)}.html"


def is_web_link(url: object) -> bool:
    return isinstance(url, str) and url.startswith(("https://", "http://"))
