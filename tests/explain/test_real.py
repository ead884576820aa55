"""Whole explanations on a real release. `# site` marks the line that must come first."""

import pytest

from torchleak import nullcuda
from torchleak.measuring.undoing import Undoing

pytestmark = pytest.mark.real_torch
needs_nullcuda = pytest.mark.skipif(bool(nullcuda.why_unavailable(None)), reason="no nullcuda")


def assert_blamed(found, kind, *mistakes):
    assert found.missing == []
    assert found.sites[0].source.endswith("# site")
    assert 0.8 <= found.explained_share <= 1.2
    assert found.conclusion.kind == kind
    assert [each.mistake for each in found.remedies if each.mistake != "known"] == list(mistakes)


@pytest.mark.long
def test_a_running_loss_in_a_script_is_the_users_though_its_graph_is_native(explained):
    _, found = explained("""
        def train(model):
            total = 0
            for _ in range(1000):
                loss = model(torch.ones(8, 16)).tanh().square().mean()  # site
                loss.backward()
                total = total + loss
        train(torch.nn.Linear(16, 1))
    """)
    assert_blamed(found, "user", "kept_graph")
    assert found.holders[0].chain == ["total", "Tensor"]
    assert found.holders[0].source == "total = total + loss"
    assert found.holders[0].released
    assert found.tensors[0].grad_fn == "AddBackward0"


@pytest.mark.long
def test_a_recurrent_state_is_blamed_though_other_variables_share_its_graph(explained):
    _, found = explained("""
        weight = torch.ones(8000, requires_grad=True)
        state = (torch.zeros(8000), torch.zeros(2, 4000))
        for _ in range(1000):
            mixed = (weight * state[0]).tanh() + state[1].view(-1)  # site
            state = (mixed.view(-1), mixed.view(2, 4000))
            loss = state[0].sum() + state[1].sum()
    """)
    assert_blamed(found, "user", "kept_graph")
    (holder,) = found.holders
    assert holder.released
    assert holder.chain[0].startswith("state[") and holder.source.startswith("state = ")
    assert {"state[0]", "state[1]", "loss"} <= {holder.chain[0], *holder.same_graph}
    assert all(kind.chain for kind in found.tensors)


@pytest.mark.long
def test_a_state_that_a_models_call_is_still_returning_is_the_users(explained):
    _, found = explained(
        """
        class Cell(torch.nn.Linear):
            def forward(self, state):
                wide = super().forward(state).tanh()  # site
                return wide, wide[:, :64]
        cell, state = Cell(64, 128), torch.ones(32, 64)
        for _ in range(1000):
            output, state = cell(state)
    """,
        steps=40,
    )
    assert_blamed(found, "user", "no_grad", "kept_graph")
    assert (found.holders[0].chain[0], found.holders[0].same_graph) == ("state", ["output"])
    assert "state = state.detach()" in found.remedies[1].advice


@pytest.mark.long
def test_outputs_that_validation_lets_go_are_explained_though_nothing_leaks(explained):
    record, found = explained(
        """
        model = torch.nn.Linear(64, 64)
        for epoch in range(1000):
            for batch in range(20):
                model(torch.ones(2, 64)).sum().backward()
            outputs = []
            for batch in range(30):
                with torch.no_grad():
                    output = model(torch.ones(256, 64))  # site
                outputs.append(output)
            del outputs
    """,
        steps=45,
    )
    assert record.verdict in ("clean", "bounded")
    assert_blamed(found, "user", "growing_container")
    assert found.conclusion.summary.startswith("Nothing leaks")
    assert found.holders[0].source == "outputs.append(output)"


@pytest.mark.long
def test_a_full_cache_and_frozen_untracked_objects_do_not_mislead(explained, tmp_path):
    (tmp_path / "sibling.py").write_text(
        "import numpy\nseen = {}\n"
        "def note():\n    seen[str(len(seen))] = numpy.ones(1000)  # site\n"
    )
    _, found = explained("""
        import collections, gc, sibling
        ring = collections.deque(maxlen=20)
        def step():
            ring.append(torch.ones(50_000))
            sibling.note()
            gc.freeze()
    """)
    assert_blamed(found, "user", "growing_container")
    assert [holder.chain for holder in found.holders] == [["sibling.seen", "dict", "ndarray"]]
    assert (found.holders[0].file, found.holders[0].line) == (str(tmp_path / "sibling.py"), 4)
    assert not any("ring" in site.source for site in found.sites)
    assert found.tensors == []


@pytest.mark.long
def test_hooks_in_a_librarys_table_and_a_lost_reference_are_mixed_evidence(explained):
    _, found = explained("""
        import ctypes
        from torch.nn.modules.module import register_module_forward_hook
        def step():
            table = torch.ones(6000)  # site
            register_module_forward_hook(lambda *_: table)
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(torch.ones(4000)))
    """)
    assert_blamed(found, "mixed", "hooks", "native")
    assert found.conclusion.shares == pytest.approx({"library": 0.6, "native": 0.4}, abs=0.05)
    assert found.holders[0].chain[0] == "torch.nn.modules.module._global_forward_hooks"
    assert found.holders[0].source.startswith("register_module_forward_hook(")
    assert {kind.shape[0]: bool(kind.chain) for kind in found.tensors} == {6000: True, 4000: False}


def test_a_cycle_is_traced_with_the_collector_off(explained):
    record, found = explained("""
        class Router:
            def __init__(self):
                self.routes = torch.zeros(20_000)  # site
                self.handler = self.route
            def route(self): ...
        def step():
            Router()
    """)
    assert record.verdict == "cycle"
    assert_blamed(found, "cycle", "cycle")
    assert found.cycles[0].loop == "Router.handler.__self__"
    assert found.tensors[0].chain == ["Router.routes", "Tensor"]


@pytest.mark.long
def test_create_graph_and_an_open_autocast_region_are_native(explained):
    _, found = explained("""
        def setup():
            torch.autocast("cpu", dtype=torch.bfloat16).__enter__()
        def step():
            weight = torch.ones(200, 100, requires_grad=True)  # site
            torch.mm(torch.ones(1, 200), weight)
            leaf = torch.ones(5000, requires_grad=True)
            leaf.exp().sum().backward(create_graph=True)
    """)
    assert_blamed(found, "native", "create_graph", "autocast")
    assert found.holders == []


def test_jit_constants_are_native(explained):
    _, found = explained(
        """
        import gc
        from torch.jit._trace import trace
        class Shift(torch.nn.Module):
            def forward(self, x):
                return x + self.offset
        def step():
            module = Shift()
            module.offset = torch.ones(1_000_000)  # site
            trace(module, torch.ones(1), check_trace=False)
        """,
        steps=12,
    )
    assert_blamed(found, "native", "jit_constants")
    assert [(leak.scenario, leak.fixed) for leak in found.known] == [("jit_freeze", None)]


@pytest.mark.long
def test_kept_mappings_and_their_descriptors(explained):
    source = """
        import pathlib
        class Batches(list):
            def clear(self):
                pathlib.Path(__file__).unlink()
        def setup():
            return Batches()
        def step(batches):
            batches.append(torch.ones(8192).share_memory_())  # site
    """
    record, found = explained(source, undoing=(undoing := Undoing()))
    assert record.counter == "mapped"
    assert_blamed(found, "user", "growing_container")
    assert found.holders[0].released
    assert undoing.undone == [], "letting go must not call the workload's methods"
    assert any("/dev/shm" in line for line in found.conclusion.evidence)


@pytest.mark.long
def test_letting_go_runs_no_finaliser(explained):
    source = """
        import weakref
        def save(*_):
            open("saved", "w").close()
        def writer():
            try:
                yield
            finally:
                save()
        class Result:
            __del__ = save
        class Part: ...
        results, watchers = [], []
        def step():
            result = Result()
            result.data, result.writer = torch.ones(20_000), writer()
            result.parts = Part(), Part()
            next(result.writer)
            weakref.finalize(result.parts[0], save)
            watchers.append(weakref.ref(result.parts[1], save))
            results.append(result)
    """
    _, found = explained(source, undoing=(undoing := Undoing()))
    assert (found.holders[0].chain[0], found.holders[0].released) == ("results", True)
    assert undoing.undone == []


def test_a_cache_that_fills_gets_no_culprit(explained):
    record, found = explained("""
        import collections
        ring = collections.deque(maxlen=20)
        def step():
            ring.append(torch.ones(50_000))
    """)
    assert (record.verdict, found.conclusion.kind) == ("bounded", "none")
    assert found.sites == found.holders == found.tensors == found.remedies == []


@needs_nullcuda
def test_a_list_of_activations_on_a_device(explained):
    _, found = explained(
        """
        history = []
        def setup(device):
            return torch.nn.Linear(256, 512).to(device)
        def step(layer):
            batch = torch.ones(64, 256, device="cuda")
            with torch.no_grad():
                hidden = layer(batch)  # site
            history.append(hidden)
        """,
        device="nullcuda",
    )
    assert_blamed(found, "user", "growing_container")
    assert ".cpu()" in found.remedies[0].advice
    (kind,) = found.tensors
    assert (kind.shape, kind.device) == ((64, 512), "cuda:0")
    assert kind.chain == ["history", "list", "Tensor"]


@needs_nullcuda
@pytest.mark.parametrize("then", ["pass", "torch.empty(3 << 28, device='cuda')"])
def test_fragmentation_names_what_pins_the_segment(explained, then):
    record, found = explained(
        f"""
        def step():
            torch.empty(1 << 29, device="cuda")
            result = torch.empty(1 << 24, device="cuda")  # site
            {then}
            return result
        """,
        device="nullcuda",
        steps=10,
        capacity=4 << 30,
    )
    assert record.verdict == "fragmentation"
    assert_blamed(found, "fragmentation", "pinned_segments")
    assert found.sites[0].stranded_bytes == record.stranded_bytes
    assert found.tensors[0].shape == (1 << 24,)
