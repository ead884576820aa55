import re
from pathlib import Path

import pytest
from npm_once import needs_npm, put_npm_on_path

from torchleak.support.paths import cache_dir

NOTICE = "keep asv's own links"


def loaded_files():
    page = Path("html/asv/index.html").read_text()
    return re.findall(r'<(?:script|link)[^>]*?(?:src|href)="([^"]+)"', page)


@needs_npm
def test_the_libraries_are_fetched_once_and_again_if_damaged(project, monkeypatch, tmp_path):
    project.store("2.8.0")
    assert NOTICE not in project.call("asv", "publish")[0]
    (cache_dir() / "npm" / "jquery-3.3.1.tgz").write_bytes(b"cut")
    assert NOTICE not in project.call("asv", "publish")[0]
    put_npm_on_path(monkeypatch, tmp_path, "exit 1")
    assert NOTICE not in project.call("asv", "publish")[0]
    assert "torchleak/vendor/jquery/jquery.min.js" in loaded_files()
    assert all(Path("html/asv", name).is_file() for name in loaded_files())
    assert Path("html/asv/torchleak/vendor/jquery/LICENSE.txt").is_file()


@pytest.mark.parametrize(
    ("npm", "cause"),
    [
        (None, "No such file or directory: 'npm'"),
        ("echo npm error code ENOTFOUND >&2; exit 1", "ENOTFOUND"),
        ("echo other > blueimp-md5-2.19.0.tgz", "pinned checksum"),
    ],
)
def test_without_them_asvs_links_stay_and_publish_says_why(
    project, monkeypatch, tmp_path, npm, cause
):
    project.store("2.8.0")
    monkeypatch.setenv("PATH", str(tmp_path))
    if npm:
        put_npm_on_path(monkeypatch, tmp_path, npm)
    _, err = project.call("torchleak", "publish", "--results", "results")
    assert err.count(NOTICE) == 1 and cause in err
    assert sum(name.startswith("https://") for name in loaded_files()) == 10
    assert not list(cache_dir().glob("npm/*"))
    assert '<script src="http' not in Path("html/index.html").read_text()
