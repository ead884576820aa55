import pytest
from asv.util import UserError

from torchleak.asv_plugin.history import ReleaseHistory
from torchleak.releases.table import newest


@pytest.mark.parametrize(
    ("spec", "tags"),
    [
        ("v2.8.0", ["v2.8.0"]),
        ("2.8.0^!", ["v2.8.0"]),
        ("v2.10.0^", ["v2.9.1"]),
        ("2.10.0~2", ["v2.9.0"]),
        ("v2.9.0..v2.10.0", ["v2.10.0", "v2.9.1"]),
        ("2.9.1^..2.10", ["v2.10.0", "v2.9.1"]),
        ("2.8.0,v2.10.0", ["v2.10.0", "v2.8.0"]),
        ("main^!", [f"v{newest()}"]),
        ("99.0.0", ["v99.0.0"]),
    ],
)
def test_ranges(spec, tags):
    assert ReleaseHistory("results", "").get_hashes_from_range(spec) == tags


@pytest.mark.parametrize("spec", ["abc123", "2.8.7", "../x", "1.8.0^", "2.1..x", ""])
def test_what_names_no_release_is_refused(spec):
    with pytest.raises(UserError):
        ReleaseHistory("results", "").get_hashes_from_range(spec)


def test_revisions_follow_versions_and_include_releases_beyond_the_table(project):
    project.store("99.0.0")
    history = ReleaseHistory("results", "")
    revisions = history.get_revisions({"v2.10.0", "v2.9.1", "v99.0.0"})
    assert sorted(revisions, key=revisions.get) == ["v2.9.1", "v2.10.0", "v99.0.0"]
    assert history.get_branch_commits(None)[0] == "v99.0.0"


def test_new_fills_the_gaps_behind_the_newest_result():
    missing = ReleaseHistory("results", "").get_new_branch_commits([None], [f"v{newest()}"])
    assert "v2.8.0" in missing and f"v{newest()}" not in missing
