"""Records the traces that tests/verdict/test_traces.py replays.

    python scripts/record_traces.py [NAME...] [--torch 2.8.0]

Record them again when the probe reads something new. A change to the judge alone needs none.
"""

import argparse
import gzip
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path

FOLDER = Path(__file__).parents[1] / "tests" / "verdict"


def main() -> None:
    known = runpy.run_path(str(FOLDER / "programs.py"))["KNOWN"]
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("names", nargs="*", default=list(known))
    parser.add_argument("--torch", default="2.8.0")
    options = parser.parse_args()
    for name in options.names:
        with tempfile.TemporaryDirectory() as scratch:
            Path(scratch, f"{name}.py").write_text(known[name].source)
            words = [f"{name}.py", f"--torch={options.torch}", "--threads=1", *known[name].options]
            check = [sys.executable, "-m", "torchleak", "check", "--save-trace=trace.json", *words]
            subprocess.run(check, cwd=scratch, check=False)
            trace = Path(scratch, "trace.json").read_bytes().replace(scratch.encode(), b"project")
        (FOLDER / "traces" / f"{name}.json.gz").write_bytes(gzip.compress(trace, mtime=0))


if __name__ == "__main__":
    main()
