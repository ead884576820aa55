"""Results get committed and published, and an error's text can hold anything."""

import os
import re
import socket
from typing import Any

import msgspec

from torchleak.records.model import E, Record
from torchleak.support.masking import Mask
from torchleak.support.paths import cache_dir
from torchleak.support.text import encodable

# Shorter values, such as `1` or `true`, are no secret and would match ordinary words.
_SHORTEST_SECRET = 10
_FOLDERS = re.compile(r"(?<![\w.:/>~])/(?:[^\s/'\"():,]+/)+")


def anonymous(entry: E, mask: Mask | None = None) -> E:
    """The entry with no credential, folder, host name or environment variable in its free text.

    A record says in a note what was masked.
    """
    mask = mask or Mask()
    changes: dict[str, Any] = {
        "scenario": encodable(entry.scenario),
        "variant": entry.variant and encodable(entry.variant),
        # A value's reason is mostly in our own words, which a variable could match.
        "reason": encodable(mask.text(entry.reason))
        if entry.has_value
        else scrubbed(entry.reason, mask),
    }
    if isinstance(entry, Record):
        changes["details"] = _each_scrubbed(entry.details, mask)
        changes["notes"] = _each_scrubbed(entry.notes, mask)
    if (note := mask.take_note()) and isinstance(entry, Record):
        changes["notes"].append(note)
    return msgspec.structs.replace(entry, **changes)


def _each_scrubbed(value: Any, mask: Mask, field: str = "") -> Any:
    if isinstance(value, dict):
        return {key: _each_scrubbed(item, mask, key) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_each_scrubbed(item, mask, field) for item in value]
    return scrubbed(value, mask, field) if isinstance(value, str) else value


def scrubbed(text: str, mask: Mask, field: str = "") -> str:
    if len(cache_dir().parts) > 1:
        text = text.replace(str(cache_dir()), "<cache>")
    text = mask.homes(mask.data(text, field))
    for value in sorted(os.environ.values(), key=len, reverse=True):
        if len(value) >= _SHORTEST_SECRET:
            text = text.replace(value, "<variable>")
    text = encodable(_FOLDERS.sub(".../", text))
    host = socket.gethostname()
    return re.sub(rf"(?<![\w-]){re.escape(host)}(?![\w-])", "<host>", text) if host else text
