"""Sizes and durations as text. Whatever `format_bytes` prints, `parse_bytes` reads."""

import re

KIB, MIB, GIB, TIB = 1 << 10, 1 << 20, 1 << 30, 1 << 40

_SIZE = re.compile(r"(\d{1,3}(?:,\d{3})+|\d{1,20}(?:\.\d+)?)\s*(?:([kmgt])(i?))?b?", re.IGNORECASE)


def format_bytes(size: float) -> str:
    """A size in the largest binary unit that keeps two digits before the point."""
    for unit, name in ((TIB, "TiB"), (GIB, "GiB"), (MIB, "MiB"), (KIB, "KiB")):
        scaled = size / unit
        if abs(scaled) >= 100:
            return f"{scaled:,.0f} {name}"
        if abs(scaled) >= 10:
            return f"{scaled:.1f} {name}".replace(".0 ", " ")
    return f"{size:,.0f} B"


def format_duration(seconds: float) -> str:
    for unit, name in ((86_400, "days"), (3600, "hours"), (60, "minutes")):
        if seconds >= 2 * unit:
            return f"{seconds / unit:,.{1 if seconds < 10 * unit else 0}f} {name}"
    return f"{seconds:.0f} seconds" if seconds >= 2 else f"{seconds:.1f} seconds"


def parse_bytes(text: str) -> int:
    """Read `14GiB`, `400 MB` or `1024`. A bare `G` is binary, as in `ulimit` and `docker`."""
    match = _SIZE.fullmatch(text.strip())
    if not match:
        raise ValueError(f"{text!r} is not a size; write it like 14GiB, 512MiB or 2GB")
    number, prefix, binary = match.groups()
    base = 1000 if not binary and text.strip().lower().endswith("b") else 1024
    power: int = base ** ("kmgt".index(prefix.lower()) + 1) if prefix else 1
    return int(float(number.replace(",", "")) * power)
