from torchleak.probe.segments import MAX_BLOCKS, MAX_SEGMENTS, summarise_segments
from torchleak.report.picture import segments_figure
from torchleak.support.units import MIB


def segment(*sizes):
    """Block sizes in MiB; a negative one is free."""
    states = {True: "active_allocated", False: "inactive"}
    return {"blocks": [{"size": abs(size) * MIB, "state": states[size > 0]} for size in sizes]}


def test_a_large_snapshot_is_bounded_and_keeps_its_totals():
    snapshot = [segment(1, -1)] * 500 + [segment(*[1, -2] * 1000)]
    segments = summarise_segments(snapshot)
    assert len(segments) == MAX_SEGMENTS
    assert 1 < len(segments[0].blocks) <= MAX_BLOCKS
    totals = [
        sum(getattr(each, key) for each in segments) for key in ("count", "size", "allocated")
    ]
    assert totals == [501, 4000 * MIB, 1500 * MIB]


def test_the_picture_tells_stranded_from_cached():
    segments = summarise_segments([segment(128), segment(-20), segment(-64, 128, -3904)])
    (axes,) = segments_figure(segments, "title").axes
    assert axes.get_title().startswith("4,244 MiB reserved, 256 MiB live, 3,968 MiB stranded")
    assert [(bar.get_x(), bar.get_width()) for bar in axes.patches[:2]] == [(0, 4096), (64, 128)]
    assert axes.texts[1].get_text() == "0 B live, 20 MiB cached"


def test_no_segments_and_a_title_that_looks_like_maths(tmp_path):
    segments_figure([], r"cost_$\nonsense{$.py").savefig(tmp_path / "plot.png")
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
