"""Reads posted.txt."""

from dataclasses import dataclass
from pathlib import Path

POSTED = Path(__file__).with_name("posted.txt")


@dataclass(frozen=True)
class Posted:
    name: str
    verdicts: list[str]
    bytes_per_step: int | None
    source: str

    @property
    def loop_lines(self):
        lines = enumerate(self.source.split("\n"), 1)
        return [number for number, line in lines if line.endswith(("# <-", "# <?"))] or [None]

    def save(self, folder):
        path = folder / f"{self.name}.py"
        path.write_text(self.source)
        return str(path)


def read_corpus(path=POSTED):
    corpus = []
    for section in path.read_text().split("\n=== ")[1:]:
        heading, _, body = section.partition("\n")
        name, verdicts, *rate = heading.split()
        source = f"import torch\nfrom torch import nn\n{body}"
        corpus.append(Posted(name, verdicts.split(","), int(rate[0]) if rate else None, source))
    return corpus
