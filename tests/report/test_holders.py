"""What is said of holders claims no more than the look or the trace has shown."""

import pytest

from torchleak.explain.model import Conclusion, Explanation, LeakHolder, LeakSite
from torchleak.protocol.findings import LiveHolder
from torchleak.protocol.looks import DeniedRequest, Look
from torchleak.report.explanation import allocating_text
from torchleak.report.holders import growth_lines
from torchleak.report.watching import look_sentences
from torchleak.support.units import GIB
from torchleak.trace.steps import Identity
from torchleak.watch.looks import Seen


@pytest.mark.parametrize(("grown", "said"), [(0, "has grown"), (None, "was seen to grow")])
def test_growth_that_is_not_known_is_not_ruled_out(grown, said):
    holders = [LiveHolder("user", "heap", GIB, ("cache",), grown_bytes=grown)]
    assert list(growth_lines(holders, 5.0))[-1][0].startswith(f"No holder {said} since")


def test_a_large_dataset_does_not_hide_what_filled_the_device():
    holders = [
        LiveHolder("user", "heap", 200 * GIB, ("dataset",)),
        LiveHolder("user", "device_allocated", 15 * GIB, ("outputs",)),
    ]
    failed = DeniedRequest(GIB, None, None)
    look = Look(1, Identity(), "", "cuda", {}, holders, (), 0.0, 1.0, failed=failed)
    assert "Large: outputs, 15 GiB on the device." in look_sentences(Seen(look, holders, None))


@pytest.mark.parametrize(("kept_elsewhere", "is_cleared"), [(1.0, True), (0.3, False)])
def test_a_line_is_cleared_only_if_others_keep_what_it_makes(kept_elsewhere, is_cleared):
    holder = LeakHolder(
        kind="user", scope="global", chain=["rows"], file="a.py", line=7, alike=0, bytes_per_step=1,
        share=kept_elsewhere, released=True, graph_nodes_per_step=0, same_graph=[],
    )  # fmt: skip
    site = LeakSite(
        file="a.py", line=5, function="f", source="", in_user_code=True, counter="heap", stack=(),
        share=0.7,
    )  # fmt: skip
    found = Explanation(conclusion=Conclusion("mixed", ""), holders=[holder])
    assert ("does not keep it" in allocating_text(site, found)) == is_cleared
