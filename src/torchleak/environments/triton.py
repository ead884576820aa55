"""Triton, which a lean environment leaves out, beside an interpreter whose program needs it."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from torchleak.environments.cache import use_extras
from torchleak.environments.interpreter import Interpreter
from torchleak.support.errors import Unavailable


@contextmanager
def use_triton(interpreter: Interpreter) -> Iterator[Interpreter]:
    """With the version that its torch asks for."""
    from torchleak.environments.extras import read_torch_contents

    torch = read_torch_contents(interpreter).packages["torch"]
    pins = [text for text in torch.requires if re.match(r"(pytorch[-_])?triton\b", text)]
    if not pins:
        raise Unavailable(f"torch {torch.version} names no version of Triton")
    with use_extras(interpreter, pins) as extended:
        yield replace(extended, extras={**extended.extras, **interpreter.extras})
