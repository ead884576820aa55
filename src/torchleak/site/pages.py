"""Writes the pages. Each machine has a set of its own; the fullest history is the front page."""

import shutil
from collections.abc import Callable, Mapping
from functools import cache, partial
from pathlib import Path
from typing import Any

import jinja2
import pygments
from markupsafe import Markup
from pygments.formatters import HtmlFormatter
from pygments.lexers import PythonLexer

from torchleak.history.comparison import changes_beyond_noise
from torchleak.history.load import History
from torchleak.history.machine import Machine
from torchleak.nullcuda import DEFAULT_CAPACITY
from torchleak.releases.table import all_releases, release_date, version_key, version_order
from torchleak.report import costs, models, wording
from torchleak.report.pages import load_templates
from torchleak.site import changes, charts, marks, search
from torchleak.site.asv_pages import asv_link
from torchleak.site.names import is_web_link, scenario_page, slug
from torchleak.site.reproduce import recipes
from torchleak.support.masking import Mask
from torchleak.support.text import printable
from torchleak.targets.catalogue import IMPORT_TORCH

_HERE = Path(__file__).parent
_NO_RESULTS = Machine("", False, {}, (), ())


def write_pages(history: History, site: Path) -> None:
    _write_static(site / "static")
    machines = history.machines or [_NO_RESULTS]
    homes = {machine: f"machines/{slug(machine.name)}/" for machine in machines[1:]}
    homes[machines[0]] = ""
    mask = Mask(files={target.path: target.source for target in history.targets})
    masked = cache(partial(_masked, mask))
    templates = _templates(masked)

    def write(machine: Machine, page: str, template: str, **values: Any) -> None:
        path = site / homes[machine] / page
        text = templates.get_template(template).render(
            history=history,
            machine=machine,
            homes=homes,
            page=page,
            root="../" * (homes[machine] + page).count("/"),
            home="../" * page.count("/"),
            columns=columns(machine),
            picture=partial(charts.save, site),
            **values,
        )
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(printable(text), encoding="utf-8")

    for machine in machines:
        write(machine, "index.html", "front.html")
        write(machine, "search.html", "search.html")
        write(machine, "compare.html", "compare.html")
        script = changes.script(machine, history.targets, masked)
        (site / homes[machine] / "changes.js").write_text(script, encoding="ascii")
        write(machine, scenario_page(IMPORT_TORCH.name), "import.html", target=IMPORT_TORCH)
        for target in history.targets:
            write(machine, scenario_page(target.name), "scenario.html", target=target)


def columns(machine: Machine) -> list[str]:
    """The measured releases and those between them, so that a gap in the history shows as one."""
    if not machine.releases:
        return []
    first, last = version_key(machine.releases[0]), version_key(machine.releases[-1])
    between = (r.version for r in all_releases() if first < version_key(r.version) < last)
    return sorted({*machine.releases, *between}, key=version_key)


def _release_before(machine: Machine, name: str) -> str | None:
    """None also where `name` itself was not measured."""
    earlier = [r for r in machine.releases if version_order(r) < version_order(name)]
    return earlier[-1] if earlier and name in (*machine.releases, *machine.builds) else None


def _masked(mask: Mask, text: str) -> str:
    """A link stays whole, even that of a machine called `home`."""
    is_link = " " not in text and not text.startswith("/")
    return mask.identifier(text) if is_link else mask.homes(mask.identifier(text))


def _templates(masked: Callable[[str], str]) -> jinja2.Environment:
    templates = load_templates(masked, _HERE / "templates")
    templates.globals.update(
        wording=wording,
        search=search,
        spans_of=lambda among: [(series, span) for series in among for span in series.spans],
        recipes=recipes,
        stand_in_capacity=DEFAULT_CAPACITY,
        official_releases=[release.version for release in all_releases()],
        charts=charts,
        costs=costs,
        changes_beyond_noise=changes_beyond_noise,
        marks=marks,
        models=models,
        page_of=lambda target: scenario_page(target.name),
        release_before=_release_before,
        import_torch=IMPORT_TORCH,
        release_date=release_date,
        asv_link=asv_link,
        upstream_links=_upstream_links,
    )
    templates.filters.update(
        python=_highlighted,
        breakable=_breakable,
    )
    templates.tests.update(web_link=is_web_link)
    return templates


def _upstream_links(upstream: Mapping[str, Any]) -> list[str]:
    also = upstream.get("also") or ()
    links = [upstream.get("url"), *(also if isinstance(also, list | tuple) else [also])]
    return [str(link) for link in links if link]


def _breakable(name: str) -> Markup:
    return Markup("_<wbr>").join(name.split("_"))


@cache
def _highlighted(source: str) -> Markup:
    """Pygments escapes the text."""
    masked = Mask(source=source).code(source)
    return Markup(pygments.highlight(masked, PythonLexer(), HtmlFormatter(nowrap=True)))


def _write_static(folder: Path) -> None:
    folder.mkdir()
    for source in (_HERE / "static").iterdir():
        shutil.copyfile(source, folder / source.name)
    (folder / "marks.css").write_text(marks.stylesheet())
