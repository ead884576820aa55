"""Masking neither fails nor hangs, whatever the text. Every secret here is made up."""

import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from torchleak.support.masking import Mask

RANDOM = "FAKE0a1b2c3d4e5f"
WORDS_OF_PYTHON = ("if", " in ", "match ", "case ", "eq(")


@given(
    st.lists(
        st.sampled_from(
            [*"\"'\\\n #=:,()[]{}-|@/\x00\udc80", "token", "key", "a1", *WORDS_OF_PYTHON]
        )
    )
)
def test_any_text_can_be_masked_and_a_known_secret_never_survives(parts):
    text = f"{''.join(parts)} {RANDOM}"
    mask = Mask(["--token", RANDOM, text], text)
    for masked in (mask.text(text), mask.code(text), *mask.words([text])):
        assert RANDOM not in masked


LARGE = """
from torchleak.support.masking import Mask
units = ["token", "token=", "key=", "key=[", 'token="', " ", "a://b:", "eyJ", "key:\\n "]
units += ['"a"==', "key: '\\n", "for pw in ["]
units += ['["a"==pw,', 'eq("a",', "match pw:\\n ", 'key: "a\\n', "a pw=b&"]
units += ["mysql ", "'\\"", "key | "]
for unit in units:
    text = "token = " + unit * (300_000 // len(unit))
    Mask(source=text).text(text)
secrets = [f"made-up-{number:x}" for number in range(30_000)]
mask = Mask(source=f"API_KEYS = {secrets}")
print(mask.text(" ".join(secrets)).count("<masked>"))
"""


@pytest.mark.long
def test_long_lines_and_many_secrets_do_not_hang_it():
    """Seconds in all, where any quadratic search would take hours."""
    assert subprocess.check_output([sys.executable, "-c", LARGE], timeout=600).split() == [b"30000"]
