"""Explanations of commands. `# keeps` marks the line that a holder must name."""

import json
import os
import textwrap
import venv
from pathlib import Path

import pytest

from torchleak.cli.main import main
from torchleak.support.paths import PACKAGE_DIR

pytestmark = [pytest.mark.real_torch, pytest.mark.long]


def write(name, source):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text("import torch\n" + textwrap.dedent(source))


@pytest.fixture
def explain(real_release, capsys):
    def run(*command, options=("--torch", real_release), steps=200):
        limits = ["--steps", str(steps), "--budget", "60"]
        assert main(["explain", *options, *limits, "--json", "--", *command]) == 1
        found = json.loads(capsys.readouterr().out)
        assert found["missing"] == []
        assert found["holders"][0]["source"].endswith("# keeps")
        assert 0.75 <= found["explained_share"] <= 1.25
        files = [frame["file"] for site in found["sites"] for frame in site["stack"]]
        assert not [file for file in files if file.startswith(str(PACKAGE_DIR))]
        return found

    return run


def mistakes(found):
    return [remedy["mistake"] for remedy in found["remedies"]]


def test_the_rank_that_leaks_is_the_one_explained(explain):
    write(
        "app/run.py",
        """
        import os
        def work(rank, together):
            os.environ["RANK"] = str(rank)
            model, kept = torch.nn.Linear(64, 64), []
            for _ in range(100_000):
                loss = model(torch.ones(64, 64)).tanh().sum()
                loss.backward()
                together.wait()
                if rank == 1:
                    kept.append(loss)  # keeps
        if __name__ == "__main__":
            together = torch.multiprocessing.get_context("spawn").Barrier(2)
            torch.multiprocessing.spawn(work, (together,), nprocs=2)
        """,
    )
    found = explain("python", "-m", "app.run")
    assert (found["process"]["rank"], found["process"]["verdict"]) == (1, "leak")
    assert mistakes(found) == ["kept_graph"]


def test_the_second_of_two_like_programs_on_an_interpreter_that_a_script_chose(
    explain, real_python, tmp_path
):
    venv.create("own", symlinks=True)
    (torchs,) = real_python.parents[1].glob("lib/python*/site-packages")
    (packages,) = Path("own").glob("lib/python*/site-packages")
    if torchs.parent.name != packages.parent.name:
        pytest.skip("the release is for another Python")
    (packages / "torch.pth").write_text(str(torchs))
    write(
        "engine.py",
        """
        class Meter:
            seen = []
            def update(self, output):
                self.last = output
                self.seen += [output] * self.keeps  # keeps
        def run(keeps):
            model, meter = torch.nn.Linear(64, 64), Meter()
            meter.keeps = keeps
            for _ in range(80):
                meter.update(model(torch.ones(64, 64)))
        """,
    )
    write("run.py", "import engine, sys\nengine.run(int(sys.argv[1]))\n")
    found = explain("sh", "-c", "own/bin/python run.py 0; own/bin/python run.py 1", options=())
    assert found["holders"][0]["file"] == str(tmp_path / "engine.py")
    assert mistakes(found) == ["no_grad", "kept_graph"]
    assert os.listdir(packages) == ["torch.pth"]


def test_a_leak_under_what_each_epoch_lets_go_of(explain):
    write(
        "run.py",
        """
        import engine
        engine.run()
        """,
    )
    write(
        "engine.py",
        """
        def run():
            model, kept = torch.nn.Linear(8, 8), {}
            for epoch in range(7):
                outputs = []
                for batch in range(37):
                    model(torch.ones(8)).sum().backward()
                    outputs.append(torch.ones(20_000))
                    kept[epoch, batch] = torch.ones(1000)  # keeps
        """,
    )
    found = explain("python", "run.py", steps=2000)
    assert [holder["chain"][0] for holder in found["holders"]] == ["kept"]
    assert found["sites"][0]["source"].endswith("# keeps")


def test_a_program_that_ends_sooner_when_it_is_run_again(explain, real_release):
    write(
        "run.py",
        """
        import os
        again, kept = os.path.exists("ran"), []
        open("ran", "w").close()
        for _ in range(30 if again else 200):
            kept.append(torch.ones(1000))  # keeps
        """,
    )
    options = "--torch", real_release, "--keep-writes"
    assert explain("python", "run.py", options=options)["conclusion"]["kind"] == "user"


def test_a_compiled_models_own_method_on_a_thread(explain):
    write(
        "serve.py",
        """
        import threading
        class Model(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.layer = torch.compile(torch.nn.Linear(64, 64), backend="eager")
                self.answers = []
            @torch.no_grad()
            def generate(self):
                state = torch.ones(64, 64)
                for _ in range(3):
                    state = self.layer(state)
                self.answers.append(state)  # keeps
        def serve(model):
            while True:
                model.generate()
        threading.Thread(target=serve, args=(Model(),)).start()
        """,
    )
    found = explain("python", "serve.py")
    assert found["step_source"] == "model"
    assert found["holders"][0]["share"] == pytest.approx(1, abs=0.1)
    assert mistakes(found) == ["growing_container"]


def test_holes_in_the_heap_are_traced_to_the_little_that_is_kept(explain):
    write(
        "run.py",
        """
        rows = []
        for _ in range(1000):
            image = torch.ones(256, 1024)
            rows.append(image.sum(dim=1))  # keeps
        """,
    )
    found = explain("python", "run.py", steps=400)
    assert (found["counter"], found["conclusion"]["kind"]) == ("resident", "fragmentation")
