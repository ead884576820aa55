"""The answers that a verdict can have."""

from typing import Literal

# Raise this when a change to the probe or to the judge makes old and new figures incomparable.
METHOD = 1

Outcome = Literal[
    "leak", "cycle", "fragmentation", "bounded", "clean", "inconclusive", "unsupported", "error"
]
FAULTS = ("leak", "cycle", "fragmentation")
"""Gravest first."""
CONCLUSIVE = (*FAULTS, "bounded", "clean")


def severity(outcome: str) -> int:
    """Of several outcomes, the one with the highest stands for all."""
    order = ("clean", "bounded", "unsupported", "inconclusive", "error", *reversed(FAULTS))
    return order.index(outcome)


def exit_code(outcome: str) -> int:
    """`git bisect run`'s codes: good, bad, skip."""
    return 1 if outcome in FAULTS else 0 if outcome in CONCLUSIVE else 125
