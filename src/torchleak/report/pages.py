"""The pages that stand alone in one file."""

from pathlib import Path
from typing import Any

import jinja2

from torchleak.support.masking import Mask
from torchleak.support.text import printable


def render_template(name: str, mask: Mask, **values: Any) -> str:
    """Every text that is put into the page passes through the mask, before it is escaped."""
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: mask.text(value) if type(value) is str else value,
    )
    return printable(templates.get_template(name).render(mask=mask, **values))
