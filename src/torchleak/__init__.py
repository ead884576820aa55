"""Is it a leak, whose is it, and which PyTorch release should you pin?"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torchleak.api import LeakError, Report, assert_no_leak, check

__all__ = ["LeakError", "Report", "assert_no_leak", "check"]


def load_ipython_extension(shell: Any) -> None:
    """`%load_ext torchleak`"""
    from torchleak.ipython import register

    register(shell)


def __getattr__(name: str) -> Any:
    # On demand: pytest imports this package on every run, and so does the measured interpreter.
    if name in __all__:
        from torchleak import api

        return getattr(api, name)
    raise AttributeError(f"module 'torchleak' has no attribute {name!r}")
