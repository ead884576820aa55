"""Frameworks that start their own ranks, on nullcuda."""

import json
from pathlib import Path

import pytest

from torchleak.cli.main import main
from torchleak.support.units import MIB

pytestmark = pytest.mark.real_torch

WEIGHTS = 8 * 16 * MIB
MODEL = """
import sys, torch
layers = torch.nn.Sequential(*(torch.nn.Linear(2048, 2048, bias=False) for _ in range(8)))
rows = torch.utils.data.DataLoader(torch.ones(640, 2048), 4)
"""
LIGHTNING = """
import lightning

class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = layers
    def training_step(self, batch):
        self.log("loss", loss := self.layers(batch).sum(), sync_dist=True)
        return loss
    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())

if __name__ == "__main__":
    lightning.Trainer(strategy=sys.argv[1], max_epochs=2).fit(Model(), rows)
"""
ACCELERATE = """
import accelerate
accelerator = accelerate.Accelerator()
model, adam, rows = accelerator.prepare(layers, torch.optim.Adam(layers.parameters()), rows)
for epoch in range(2):
    for batch in rows:
        accelerator.backward(loss := model(batch).sum())
        adam.step()
        adam.zero_grad()
        accelerator.gather_for_metrics(loss)
    accelerator.wait_for_everyone()
"""


@pytest.mark.parametrize(
    ("source", "command", "gpus", "shared_by"),
    [
        (LIGHTNING, "python fit.py ddp", 8, 1),
        (LIGHTNING, "python fit.py fsdp", 8, 8),
        (LIGHTNING, "python fit.py ddp_spawn", 3, 1),
        (ACCELERATE, "accelerate launch fit.py", 8, 1),
        (ACCELERATE, "accelerate launch --use_fsdp --num_processes 32 fit.py", 32, 32),
    ],
    ids=["lightning ddp", "lightning fsdp", "lightning spawn", "accelerate", "accelerate fsdp"],
)
def test_the_optimizers_state_is_one_ranks(in_project, capsys, source, command, gpus, shared_by):
    Path("fit.py").write_text(MODEL + source)
    status = main(
        [
            "peak",
            "--json",
            "--device=nullcuda",
            f"--gpus={gpus}",
            "--budget=20",
            "--",
            *command.split(),
        ]
    )
    found = json.loads(capsys.readouterr().out)
    assert (status, found["error"], found["gpus"]) == (0, None, gpus)
    state = found["highest_in_step"]["optimizer"]
    assert state == pytest.approx(2 * WEIGHTS / shared_by, rel=0.01)
