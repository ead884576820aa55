import re
import runpy
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from torchleak.releases import table
from torchleak.releases.spec import parse_spec, parse_version
from torchleak.releases.table import available_versions, version_key
from torchleak.support.errors import UsageError

seeded = settings(derandomize=True, deadline=None, database=None)
versions = st.sampled_from(available_versions())


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("2.5.0", "2.5.0"),
        (" V2.5.1 ", "2.5.1"),
        ("==2.5.1", "2.5.1"),
        ("2.1", "2.1.2"),
        ("2.10,2.1.1,v2.1.1,", "2.1.1 2.10.0"),
        ("2.4..2.5", "2.4.0 2.4.1 2.5.0 2.5.1"),
        ("2.4.1..2.5.0", "2.4.1 2.5.0"),
        ("..1.8", "1.8.0 1.8.1"),
        (">=2.4.1, <2.6", "2.4.1 2.5.0 2.5.1"),
        (">=2.5,<2.6,1.13.1", "1.13.1 2.5.0 2.5.1"),
        ("2.4..2.5,!=2.4.*", "2.5.0 2.5.1"),
        ("2.5.*", "2.5.0 2.5.1"),
        ("9.1", "9.1.0"),
    ],
)
def test_forms(text, expected, on_platform):
    on_platform("linux-x86_64")
    assert parse_spec(text) == expected.split()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no release was named"),
        ("2.5.7", "2.5.1 and 2.6.0"),
        ("1.14", "1.13.1 and 2.0.0"),
        ("1.7.1", "oldest supported release is 1.8.0"),
        ("2.6..2.1", "Write 2.1..2.6"),
        ("2.5.1+cpu", "--python"),
        (">99", "no release"),
        (">=2.*", "cannot read"),
        ("../../x", "not a torch release"),
        ("2.5.1; ls", "not a torch release"),
        ("\u0662.\u0665", "not a torch release"),
    ],
)
def test_mistakes_name_the_way_out(text, message):
    with pytest.raises(UsageError, match=re.escape(message)):
        parse_spec(text)


def test_ranges_and_latest_follow_the_platform(on_platform):
    on_platform("macos-x86_64")
    assert parse_version("latest") == parse_spec("all")[-1] == "2.2.2"
    assert parse_spec("2.2.1..2.8") == ["2.2.1", "2.2.2"]


@seeded
@given(versions, versions)
def test_a_range_is_its_two_comparisons(a, b):
    a, b = sorted((a, b), key=version_key)
    known = available_versions()
    expected = known[known.index(a) : known.index(b) + 1]
    assert parse_spec(f"{a}..{b}") == parse_spec(f">={a},<=v{b}") == expected


@seeded
@given(st.lists(versions, min_size=1))
def test_a_list_is_sorted_without_repeats(chosen):
    assert parse_spec(",".join(chosen)) == sorted(set(chosen), key=version_key)


PIECES = [
    "2",
    "1",
    "0",
    "13",
    "99",
    ".",
    "..",
    ",",
    ">=",
    "<",
    "!=",
    "~=",
    "*",
    "v",
    " ",
    "all",
    "/",
]


@settings(seeded, max_examples=400)
@given(st.text() | st.lists(st.sampled_from([*PIECES, "2.5", "2.1.1", "9.0"])).map("".join))
def test_any_text_gives_plain_versions_or_a_usage_error(text):
    try:
        parsed = parse_spec(text)
    except UsageError:
        return
    assert all(re.fullmatch(r"[0-9]+\.[0-9]+\.[0-9]+", version) for version in parsed)
    assert parse_spec(",".join(parsed)) == parsed


def test_the_table_is_dated_and_holds_no_address():
    assert table.all_releases()[0].version == "1.8.0"
    assert table.release_date("1.13.1") == "2022-12-15"
    assert table.release_date("9.0.0") is None
    assert "://" not in table.TABLE_FILE.read_text()


def test_the_refresh_keeps_final_releases_only():
    script = runpy.run_path(str(Path(__file__).parents[2] / "scripts" / "refresh_releases.py"))
    names = [
        "2.0.0-cp39-cp39-manylinux1_x86_64",
        "2.0.0-1-cp310-cp310-manylinux1_x86_64",
        "2.0.0-cp313-cp313t-manylinux1_x86_64",
        "2.0.0-cp39-none-macosx_11_0_arm64",
        "2.0.0-cp38-none-macosx_11_1_arm64",
        "2.1.0rc1-cp39-cp39-manylinux1_x86_64",
        "2.1.0+cpu-cp39-cp39-manylinux1_x86_64",
        "1.7.1-cp39-cp39-manylinux1_x86_64",
    ]
    files = [
        {"filename": f"torch-{name}.whl", "upload-time": f"2023-03-1{day}T00:00:00Z"}
        for day, name in enumerate(names)
    ]
    files.append({"filename": "torch-2.2.0-cp39-cp39-manylinux1_x86_64.whl", "yanked": True})
    pythons = {"linux-x86_64": ["3.9", "3.10"], "macos-arm64": ["3.9"]}
    release = table.Release("2.0.0", "2023-03-10", pythons, {"macos-arm64": "11.0"})
    assert script["releases_from"](files) == [release]
