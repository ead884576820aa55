"""Which evidence is taken for a leak of the catalogue, given the signatures that are shipped."""

import pytest

from torchleak.explain.known import load_signatures, recognise, shipped_cases
from torchleak.explain.model import Conclusion, Explanation, LeakHolder
from torchleak.explain.remedies import with_known
from torchleak.protocol.findings import Cycle


def frames_of(scenario, torch):
    own = next(s for s in load_signatures() if (s.scenario, s.torch) == (scenario, torch))
    return {*own.own, *own.ordinary}


def held(kind, name=None, members=None):
    holder = LeakHolder(
        kind=kind, scope="global", chain=[name, "list"], alike=0, bytes_per_step=9000, share=1.0,
        released=True, graph_nodes_per_step=0, same_graph=[],
    )  # fmt: skip
    cycles = [Cycle("loop", members, [], 1.0, 9000)] if members else []
    return Explanation(
        conclusion=Conclusion(kind, ""), holders=[holder] * bool(name), cycles=cycles
    )


def names(found, frames, torch="2.16.0", verdict="leak"):
    return [leak.scenario for leak in recognise(found, frames, verdict, torch)]


def test_every_signature_is_of_a_case_that_has_its_fault_on_that_release():
    for each in load_signatures():
        assert shipped_cases()[each.scenario, each.variant].verdicts[each.torch].fault


def test_no_case_is_taken_for_one_with_other_frames():
    for each in load_signatures():
        found = names(held("native"), {*each.own, *each.ordinary}, each.torch)
        twins = {other.scenario for other in load_signatures() if other.own == each.own}
        assert set(found) <= twins, each.torch


def test_ordinary_frames_are_no_ones():
    ordinary = {name for each in load_signatures() for name in each.ordinary}
    assert names(held("native"), ordinary) == []


@pytest.mark.parametrize(
    ("kind", "name", "expected"),
    [
        ("library", "torch.serialization._serialization_tls", ["sparse_copy"]),
        ("library", "datasets.cache", []),
        ("user", "copies", []),
    ],
)
def test_the_holder_must_be_torch(kind, name, expected):
    assert names(held(kind, name), frames_of("sparse_copy", "2.16.0")) == expected


@pytest.mark.parametrize(
    ("member", "expected"), [("function helper", ["pytree_flatten_cycle"]), ("Router", [])]
)
def test_a_cycle_must_be_torchs_own(member, expected):
    frames = frames_of("pytree_flatten_cycle", "2.16.0")
    assert names(held("cycle", members=[member]), frames, verdict="cycle") == expected


def test_the_history_gives_the_fix_and_rules_out_other_releases():
    frames = frames_of("checkpoint_early_stop_function", "2.8.0")
    (leak,) = recognise(held("native"), frames, "leak", "2.7.1+cpu")
    assert (leak.scenario, leak.fixed) == ("checkpoint_early_stop_function", "2.9.0")
    assert "set_checkpoint_early_stop(False)" in leak.workaround
    assert leak.scenario not in names(held("native"), frames, "2.9.0")


@pytest.mark.parametrize(
    ("scenario", "torch", "said"),
    [
        ("masked_tensor_get_data", "2.5.1", "fixes it, but the same work has a cycle on 2.6.0 to"),
        ("checkpoint_early_stop_function", "1.11.0", "work has a leak on 2.1.0 to 2.8.0."),
        ("checkpoint_early_stop_function", "2.8.0", "Upgrading to torch 2.9.0 fixes it."),
    ],
)
def test_an_upgrade_is_not_advised_without_the_fault_that_it_brings(scenario, torch, said):
    own = next(each for each in load_signatures() if each.scenario == scenario)
    known = recognise(held("native"), {*own.own, *own.ordinary}, "leak", torch)
    assert said in with_known([], known)[0].advice


def test_a_leak_that_no_release_fixes_is_known_on_a_nightly():
    frames = frames_of("generator_unpickle", "2.16.0")
    assert names(held("native"), frames, "2.17.0.dev20270104+cpu") == ["generator_unpickle"]


@pytest.mark.real_torch
@pytest.mark.long
def test_a_leak_of_the_catalogue_is_known_in_other_work(explained):
    _, found = explained(
        """
        import copy
        def step():
            batch = {"x": torch.ones(50), "edges": torch.eye(50).to_sparse()}
            return {key: copy.copy(value) for key, value in batch.items()}
    """,
        steps=60,
    )
    assert [(leak.scenario, leak.fixed) for leak in found.known] == [("sparse_copy", None)]
    assert [remedy.mistake for remedy in found.remedies] == ["known"]
