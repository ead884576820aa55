"""Mends asv's pages: they load nothing from the internet, and read as a history of releases."""

import json
import re
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from asv.config import Config
from asv.graph import Graph, GraphSet
from asv.plugins.summarylist import SummaryList
from asv.publishing import OutputPublisher

from torchleak.asv_plugin import overviews, suite
from torchleak.asv_plugin.libraries import unpack_libraries
from torchleak.asv_plugin.lines import GraphLine, read_lines
from torchleak.support.errors import Unavailable, UsageError
from torchleak.support.progress import log

_SITE_MARK = ".torchleak-site"
_WWW = Path(__file__).with_name("www")
_FOLDER = "torchleak"
_LIBRARIES = f"{_FOLDER}/vendor"
_REMOTE = re.compile(r'(src|href)="https://[^"]+/([^"/]+)" integrity="[^"]+" crossorigin="[^"]+"')
_LABELS = {"pretty_name", "unit", "param_names", "params"}
_LOOKALIKES = str.maketrans('<>"', "\u2039\u203a\u201d")
# Here asv's helpers are defined, and none of its pages is yet.
_FIRST_PAGE = re.compile(r'(?=<script[^>]*src="summarygrid\.js")')
_SCRIPTS = ("from-disk", "site", "releases", "plots", "graph", "tables", "keyboard")
_HEAD = f"""\
    <meta name="viewport" content="width=device-width, initial-scale=1">
    <link rel="stylesheet" href="{_FOLDER}/releases.css">
    <link rel="stylesheet" href="{_FOLDER}/colours.css">
  </head>"""


class ReleasePages(OutputPublisher):  # type: ignore[misc]
    name = "releases"
    order = 2  # after asv's grid and list, whose files it replaces, and before Regressions

    @classmethod
    def publish(
        cls, conf: Config, repo: Any, benchmarks: Any, graphs: GraphSet, revisions: Any
    ) -> None:
        html = Path(conf.html_dir)
        _add_scripts(html)
        lines = read_lines(conf.results_dir, benchmarks, graphs, revisions)
        lines = _keep_drawable(benchmarks, lines)
        for benchmark in filter(lambda each: each.name in lines, suite.benchmarks()):
            overviews.replace_steps(conf, benchmark, lines[benchmark.name])
            ranked = overviews.faulty_cases_first(benchmark, lines[benchmark.name])
            benchmarks[benchmark.name].update(overviews.describe(benchmark, ranked))
            overviews.write_summary(html, ranked[0])
        for own in lines.values():
            overviews.add_intervals(html, own)
        SummaryList.publish(conf, repo, benchmarks, graphs, revisions)
        for machine in map(dict, {tuple(graph.params.items()) for _, graph in graphs}):
            _fill_missing_graphs(html, machine, benchmarks)
            overviews.rewrite_list(html, machine, lines)


def finish_pages(html: Path, site: Mapping[str, str] | None) -> None:
    """Once asv has written its index. `site` has each scenario's page in the folder above."""
    (html / _FOLDER / "site.js").write_text(f"const torchleakSite = {json.dumps(site)};\n")
    # A page opened from disk may load scripts, but no JSON.
    files = {
        path.relative_to(html).as_posix(): path.read_text(encoding="utf-8")
        for path in sorted(html.rglob("*.json"))
    }
    (html / "bundle.js").write_text(f"window.asvFiles = {json.dumps(files)};\n")


def site_around(html: Path) -> dict[str, str] | None:
    """For `finish_pages`, where stock asv publishes into a site that torchleak wrote."""
    site = html.absolute().parent
    if not ((site / _SITE_MARK).is_file() and (site / "index.html").is_file()):
        return None
    return {page.stem: f"scenarios/{page.name}" for page in sorted(site.glob("scenarios/*.html"))}


def refuse_foreign_pages(html: Path) -> None:
    """asv empties the folder that it publishes to, so that must hold our pages or nothing."""
    html = html.absolute()
    unfinished = (html / "asv.js").is_file() and not (html / "index.json").exists()
    if unfinished or (html / _FOLDER / "releases.js").is_file():
        return
    is_taken = html.exists() and (not html.is_dir() or any(html.iterdir()))
    # html/asv is part of torchleak's site, and of nobody else's.
    in_site = html.parts[-2:] == ("html", "asv") and not (html.parent / _SITE_MARK).is_file()
    if is_taken or (in_site and set(html.parent.glob("[!.]*")) - {html}):
        raise UsageError(
            f"{html if is_taken else html.parent} was not written by torchleak, so it is left as "
            "it is and nothing was published. Choose another folder with --html-dir."
        )


def _add_scripts(html: Path) -> None:
    (html / _FOLDER).mkdir()
    # Not copytree, which would carry a read-only installation's permissions into the site.
    for source in _WWW.iterdir():
        shutil.copyfile(source, html / _FOLDER / source.name)
    front = html / "index.html"
    page = _with_local_libraries(front.read_text(encoding="utf-8"), html)
    scripts = "".join(f'<script src="{_FOLDER}/{name}.js"></script>\n    ' for name in _SCRIPTS)
    page = _FIRST_PAGE.sub(scripts, page).replace("  </head>", _HEAD)
    front.write_text(page.replace("<html>", '<html lang="en">'), encoding="utf-8")


def _with_local_libraries(page: str, html: Path) -> str:
    try:
        local = unpack_libraries(html / _LIBRARIES)
    except Unavailable as error:
        log.warning(
            f"asv's pages keep asv's own links, so they need the internet: {error}. "
            "With a working npm, publishing again makes them work offline."
        )
        return page
    return _REMOTE.sub(lambda match: f'{match[1]}="{_LIBRARIES}/{local[match[2]]}"', page)


def _keep_drawable(
    benchmarks: dict[str, Any], lines: Mapping[str, list[GraphLine]]
) -> dict[str, list[GraphLine]]:
    for name, benchmark in list(benchmarks.items()):
        if name != _without_markup(name):
            log.info(f"{name} is left off asv's pages, which would read its name as HTML.")
            del benchmarks[name]
        elif not any(line.points for line in lines[name]):
            del benchmarks[name]  # never measured: an empty box in the grid
        else:
            benchmark.update(
                {key: _without_markup(benchmark[key]) for key in _LABELS & benchmark.keys()}
            )
    return {name: lines[name] for name in benchmarks}


def _without_markup(label: Any) -> Any:
    """asv's pages read labels as HTML, and a parameter may well be `<function relu>`."""
    return (
        list(map(_without_markup, label))
        if isinstance(label, list)
        else label.translate(_LOOKALIKES)
    )


def _fill_missing_graphs(
    html: Path, machine: Mapping[str, str], benchmarks: Mapping[str, Any]
) -> None:
    """The pages ask for every benchmark on every machine, measured there or not."""
    for name in [*benchmarks, "summary"]:
        path = html / f"{Graph.get_file_path(machine, name)}.json"
        if not path.exists():
            path.write_text("[]")
