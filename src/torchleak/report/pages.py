"""Fills page.html.j2, the frame of every page: those that stand alone, and the site's."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import jinja2

from torchleak.report.chart import to_svg
from torchleak.support.masking import Mask
from torchleak.support.text import printable
from torchleak.support.units import format_bytes


def load_templates(masked: Callable[[str], str], *folders: Path) -> jinja2.Environment:
    """Every text that is put into a page passes through `masked`, before it is escaped."""
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader([*folders, Path(__file__).parent]),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
        finalize=lambda value: masked(value) if type(value) is str else value,
    )
    templates.filters.update(svg=to_svg, bytes=format_bytes)
    return templates


def render_template(name: str, mask: Mask, **values: Any) -> str:
    """A page in one file, which needs no script, no server and no network."""
    return printable(load_templates(mask.text).get_template(name).render(mask=mask, **values))
