"""What a script may ask for in its inline metadata."""

import pytest

from torchleak.support.errors import UsageError
from torchleak.targets.needs import inline_requirements

BLOCK = '# /// script\n# dependencies = ["tqdm"]\n# ///\n'


@pytest.mark.parametrize(
    ("source", "found"),
    [
        (BLOCK + "# an ordinary comment\n", ["tqdm"]),
        ('# /// script\n# note = """\n# ///\n# """\n#\n# dependencies = ["a"]\n# ///', ["a"]),
        (BLOCK.replace("# ///\n", "x = 1\n# ///\n"), []),
        (BLOCK.replace("# dep", "#dep"), []),
        ("# /// other\n" + BLOCK + "# ///\n", []),
        ("# /// other\n# anything\n# ///\n\n" + BLOCK, ["tqdm"]),
    ],
    ids=["comment after", "last end counts", "unclosed", "no space", "inside another", "beside"],
)
def test_inline_metadata_follows_pep_723(source, found):
    assert inline_requirements(source, "a.py") == found


def test_a_second_script_block_is_an_error():
    with pytest.raises(UsageError, match=r"a\.py, line 5: a second"):
        inline_requirements(f"{BLOCK}\n{BLOCK}", "a.py")
