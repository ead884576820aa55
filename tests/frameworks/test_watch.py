"""`watch` names the holder in a real server and in a real trainer."""

import json
import socket
import subprocess
import sys
import threading
import time
import urllib.request
from pathlib import Path

from torchleak.cli.main import main
from torchleak.support.units import MIB

WATCH = (sys.executable, "-m", "torchleak", "watch", "--report", "report.json")
SERVER = """
import fastapi, torch

app, model = fastapi.FastAPI(), torch.nn.Linear(64, 4096)
app.state.answers = {}

@app.get("/{key}")
def answer(key: int):
    with torch.no_grad():
        app.state.answers[key] = model(torch.ones(4, 64))
    return key
"""
FIT = """
import lightning, torch

class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer, self.logits = torch.nn.Linear(32, 1 << 14), []

    def training_step(self, batch, _):
        output = self.layer(batch)
        if self.current_epoch >= 2:
            self.logits.append(output.detach())
        return output.square().mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())

batches = torch.utils.data.DataLoader(torch.randn(3200, 32), 32)
lightning.Trainer(max_epochs=9, accelerator="cuda").fit(Model(), batches)
"""


def test_a_server_that_is_asked_twice_loses_no_request(in_project, capsys):
    Path("server.py").write_text(SERVER)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = "http://{}:{}/".format(*listener.getsockname())
        command = ["uvicorn", "server:app", "--fd", str(listener.fileno()), "--no-access-log"]
        server = subprocess.Popen([*WATCH, "--", *command], pass_fds=[listener.fileno()])
    replies, is_over = [], threading.Event()
    fetch = urllib.request.build_opener(urllib.request.ProxyHandler({})).open

    def request_all():
        while not is_over.wait(0.02):
            replies.append(json.load(fetch(f"{address}{len(replies)}", timeout=120)))
        replies.append("done")

    def ask_after(count):
        count += len(replies)
        while len(replies) < count and client.is_alive():
            time.sleep(0.1)
        assert main(["explain", "--pid", str(server.pid), "--json"]) == 0
        return json.loads(capsys.readouterr().out)["holders"]

    (client := threading.Thread(target=request_all)).start()
    try:
        ask_after(20)
        grown = max(ask_after(50), key=lambda holder: holder["grown_bytes"] or 0)
    finally:
        is_over.set()
        client.join()
        server.terminate()
        server.wait()
    assert "answers" in grown["chain"][0] and grown["grown_bytes"] > 3 * MIB
    assert replies == [*range(len(replies) - 1), "done"]


def test_a_fit_that_dies_late_leaves_the_holder(in_project):
    Path("fit.py").write_text(FIT)
    command = [*WATCH, "--device", "nullcuda", "--capacity", "512MiB", "--", "python", "fit.py"]
    done = subprocess.run(command, capture_output=True, text=True)
    report = json.loads(Path("report.json").read_text())
    assert done.returncode == 1 and ".logits -> list" in done.stderr
    assert report["holders"][0]["chain"][0].endswith(".logits")
    assert report["holders"][0]["bytes"] > 400 * MIB
    assert report["out_of_memory"]["requested_bytes"] >= 2 * MIB
