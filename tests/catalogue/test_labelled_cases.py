import runpy
from pathlib import Path

from torchleak.history.load import load_history

SCRIPT = runpy.run_path(str(Path(__file__).parents[2] / "scripts" / "measure_accuracy.py"))


def test_every_case_loads_and_the_shipped_history_agrees_with_the_labels():
    folder, right = SCRIPT["LABELLED"], SCRIPT["RIGHT_VERDICTS"]
    (machine,) = load_history().choose("linux-x86_64-reference")
    series = {(s.target.name, s.variant): s for s in machine.series if s.device == "cpu"}
    cases = SCRIPT["labels"](folder, "2.11.0")
    assert {target.kind for target, _ in cases} == {"scenario"}
    assert {t.path for t, _ in cases if not t.catalogued} == set(folder.glob("*.py"))
    for release, labels in SCRIPT["truth"](folder).items():
        assert len(labels) == len(cases)
        for target in (target for target, _ in cases if target.catalogued):
            verdict = series[target.name, target.default_variant].verdict_on(release).verdict
            assert verdict in right[labels[target.name]], (target.name, release)
