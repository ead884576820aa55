"""Builds the site from a user's own results and the shipped ones."""

from pathlib import Path

from torchleak.history.load import load_history
from torchleak.site.asv_pages import write_asv_pages
from torchleak.site.folder import replacing
from torchleak.site.pages import write_pages
from torchleak.support.paths import site_dir
from torchleak.support.progress import log


def publish(results: Path | None = None, site: Path | None = None) -> Path:
    """Returns the front page. If building fails, the old site stays as it was."""
    site = site or site_dir()
    with replacing(site) as draft:
        # Read under the lock, so that of two publishes the later has the newer results.
        history = load_history(own=results)
        for note in history.notes:
            log.info(note)
        write_asv_pages(history, draft / "asv", results)
        write_pages(history, draft)
    return site / "index.html"
