"""Measure the five reported scenarios on a real NVIDIA GPU and on nullcuda, side by side.

The records go to results/, as those of `torchleak run` do, and the table to stdout as Markdown.
"""

import argparse
import sys
from collections.abc import Iterator, Sequence

from torchleak.cli.console import notify, say
from torchleak.measuring.archive import Archive
from torchleak.measuring.devices import why_absent
from torchleak.measuring.measurer import Measurer
from torchleak.measuring.request import Request
from torchleak.records.model import Record
from torchleak.releases.spec import parse_spec
from torchleak.report.finding import figure, heading
from torchleak.support.errors import TorchleakError, Unavailable
from torchleak.targets.catalogue import catalogued

SCENARIOS = ("maxpool2d", "copy_cast", "conv_softmax", "requires_grad_alias", "jit_freeze")
DEVICES = ("cuda", "nullcuda")


def _verdict(archive: Archive, request: Request, release: str) -> Record:
    if not (record := archive.stored(request, release)):
        with Measurer(release) as measurer:
            record = measurer.verdict(request).record
        archive.keep(record)
    return record


def measure_pairs(archive: Archive, releases: Sequence[str]) -> Iterator[list[Record]]:
    for release in releases:
        for target in map(catalogued, SCENARIOS):
            for variant in target.variants:
                requests = (Request(target, device, variant) for device in DEVICES)
                pair = [_verdict(archive, request, release) for request in requests]
                for record in pair:
                    notify(f"{heading(record)}: {record.verdict}; {record.reason}")
                yield pair


def table_row(real: Record, stand_in: Record) -> str:
    if not (real.has_value and stand_in.has_value):
        agreement = "not measured"
    elif real.size != stand_in.size:
        agreement = f"not comparable: {real.size} size on the GPU"
    else:
        agreement = "yes" if real.verdict == stand_in.verdict else "**no**"
    findings = (f"{record.verdict} {figure(record)}".strip() for record in (real, stand_in))
    cells = (real.torch, real.scenario, real.variant, *findings, agreement)
    return f"| {' | '.join(map(str, cells))} |"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--torch", default="latest", metavar="SPEC", help="default: latest")
    parser.add_argument("--machine", metavar="NAME", help="store results under this name")
    options = parser.parse_args()
    try:
        releases = parse_spec(options.torch)
        for device in DEVICES:
            if reason := why_absent(device, releases[0]):
                raise Unavailable(f"nothing to compare: {reason}")
        pairs = list(measure_pairs(Archive(options.machine), releases))
    except TorchleakError as error:
        notify(str(error))
        return error.exit_code
    say(f"| torch | scenario | variant | {' | '.join(DEVICES)} | same verdict |")
    say("| --- " * 6 + "|")
    for real, stand_in in pairs:
        say(table_row(real, stand_in))
    return 0


if __name__ == "__main__":
    sys.exit(main())
