import pytest
from browsed_site import browser, browser_tab, checkout, page, served, site
from site_world import make_checkout

from torchleak.cli.main import main
from torchleak.support import paths

__all__ = ["browser", "browser_tab", "checkout", "page", "served", "site"]


@pytest.fixture(autouse=True)
def shipped(tmp_path_factory, monkeypatch):
    """What came with torchleak. The current folder starts empty, as a wheel's user has it."""
    folder = make_checkout(tmp_path_factory.mktemp("shipped"))
    monkeypatch.setattr(paths, "shipped_dir", lambda: folder)
    monkeypatch.setenv("TORCHLEAK_MACHINE", "this-one")
    return folder


@pytest.fixture
def torchleak(capsys):
    def run(*arguments):
        return (main(arguments), *capsys.readouterr())

    return run
