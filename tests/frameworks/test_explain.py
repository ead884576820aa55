"""`explain` and the API on real frameworks. `# keeps` marks the line that must be named."""

import json
import os
import socket
import subprocess
import textwrap
from pathlib import Path

import pytest

from torchleak.cli.main import main
from torchleak.support.paths import PACKAGE_DIR

LIGHTNING = """
import lightning, torch

class Model(lightning.LightningModule):
    def __init__(self, leaks):
        super().__init__()
        self.layer, self.leaks, self.scores = torch.nn.Linear(32, 64), leaks, []

    def training_step(self, batch, _):
        output = self.layer(batch)
        if self.leaks:
            self.scores.append(output.softmax(-1).mean())  # keeps
        self.log("loss", loss := output.square().mean())
        return loss

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())

def fit(leaks):
    batches = torch.utils.data.DataLoader(torch.randn(3200, 32), 32)
    lightning.Trainer(max_epochs=2, accelerator="cpu").fit(Model(leaks), batches)

if __name__ == "__main__":
    fit(True)
"""
TRANSFORMERS = """
import torch, transformers

class Trainer(transformers.Trainer):
    def compute_loss(self, model, inputs, **options):
        output = model(**inputs)
        if self.leaks:
            self.logits.append(output.logits.detach())  # keeps
        return output.loss

def fit(leaks):
    config = transformers.GPT2Config(vocab_size=256, n_embd=16, n_layer=1, n_head=1)
    rows = [{"input_ids": row, "labels": row} for row in torch.randint(256, (400, 16))]
    options = transformers.TrainingArguments(
        "out", num_train_epochs=1, per_device_train_batch_size=2, use_cpu=True, report_to=[]
    )
    trainer = Trainer(transformers.GPT2LMHeadModel(config), options, train_dataset=rows)
    trainer.leaks, trainer.logits = leaks, []
    trainer.train()

if __name__ == "__main__":
    fit(True)
"""
SERVER = """
import fastapi, torch

app, model, answers = fastapi.FastAPI(), torch.nn.Linear(64, 64), []

@app.get("/")
def answer():
    output = model(torch.ones(64, 64)).tanh()
    answers.append(output.mean())  # keeps
    return {}
"""
CLIENT = """
import http.client, sys, time

while True:
    try:
        connection = http.client.HTTPConnection("127.0.0.1", int(sys.argv[1]))
        connection.request("GET", "/")
        connection.getresponse().read()
    except OSError:
        time.sleep(0.2)
"""


@pytest.fixture(autouse=True)
def _active(framework_bin, monkeypatch):
    monkeypatch.setenv("PATH", f"{framework_bin}{os.pathsep}{os.environ['PATH']}")


def explain(capsys, *arguments):
    assert main(["explain", "--json", "--budget", "40", "--steps", "300", *arguments]) == 1
    found = json.loads(capsys.readouterr().out)
    assert found["holders"][0]["source"].endswith("# keeps"), found["missing"]
    assert found["sites"][0]["in_user_code"]
    assert found["conclusion"]["kind"] == "user"
    return found, [remedy["mistake"] for remedy in found["remedies"]]


@pytest.mark.parametrize(
    ("source", "expected"),
    [(LIGHTNING, ["kept_graph"]), (TRANSFORMERS, ["growing_container"])],
    ids=["lit", "hf"],
)
def test_a_trainers_leak(source, expected, capsys):
    Path("train.py").write_text(source)
    assert explain(capsys, "--", "python", "train.py")[1] == expected


def test_a_server_without_no_grad(capsys):
    Path("app.py").write_text(SERVER)
    Path("client.py").write_text(CLIENT)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    server = ["uvicorn", "app:app", "--port", port, "--workers", "2"]
    found, mistakes = explain(capsys, "--drive", f"python client.py {port}", "--", *server)
    assert (found["process"]["role"], mistakes[0]) == ("worker", "no_grad")


@pytest.mark.parametrize("source", [LIGHTNING, TRANSFORMERS], ids=["lit", "hf"])
def test_a_fit_under_pytest(source):
    Path("train.py").write_text(source)
    Path("torchleak").symlink_to(PACKAGE_DIR)
    tests = """
        import pytest, train

        @pytest.mark.no_leak
        @pytest.mark.parametrize("leaks", [False, True])
        def test_fit(leaks):
            train.fit(leaks)
    """
    Path("test_fit.py").write_text(textwrap.dedent(tests))
    run = subprocess.run(
        ["python", "-m", "pytest", "-p", "torchleak.pytest_plugin", "-rf", "test_fit.py"],
        env={**os.environ, "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
    )
    line = next(n for n, text in enumerate(source.split("\n"), 1) if text.endswith("# keeps"))
    assert "1 failed, 1 passed" in run.stdout, run.stdout + run.stderr
    assert "FAILED test_fit.py::test_fit[True]" in run.stdout
    assert f"kept at train.py:{line}" in run.stdout
