"""Links from torchleak's pages into asv's graphs."""

from site_world import import_timing, keep, keep_series

from torchleak.history.load import load_history
from torchleak.site.asv_pages import asv_link
from torchleak.targets.catalogue import IMPORT_TORCH


def test_a_link_names_what_was_measured_and_there_is_none_to_an_empty_graph():
    keep_series({"2.8.0": 900}, device="nullcuda")
    keep_series({"2.8.0": "unsupported"})
    keep(import_timing("2.8.0", 1.5))
    history = load_history()
    [machine], drip = history.machines, history.targets[0]
    assert asv_link(machine, drip, "leak", "nullcuda", "kept") == (
        "asv/index.html#drip.track_leaked_bytes_per_step"
        "?machine=lab&p-variant=%27kept%27&p-device=%27nullcuda%27"
    )
    assert asv_link(machine, IMPORT_TORCH, "time", "cpu") == (
        "asv/index.html#import_torch.time_import?machine=lab"
    )
    empty = [("leak", "cpu"), ("leak", "cuda"), ("leak", None, "dropped"), ("time",), ("peak",)]
    assert [asv_link(machine, drip, *choice) for choice in empty] == [None] * len(empty)
