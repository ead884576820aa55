"""Trainers that rotate their checkpoints lose none of those from an earlier, plain run."""

import pytest
from undo.conftest import Trainer, snapshot

pytestmark = pytest.mark.real_torch

LIGHTNING = """
import os, sys, lightning, torch

class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer, self.kept = torch.nn.Linear(16, 1), []
    def training_step(self, batch):
        self.kept.append(torch.ones(8192, device=self.device))
        return self.layer(batch).square().mean()
    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())

keeper = lightning.pytorch.callbacks.ModelCheckpoint(
    "checkpoints", monitor="step", mode="max", save_top_k=2, save_last=True, every_n_train_steps=4
)
trainer = lightning.Trainer(max_steps=int(sys.argv[1]), max_epochs=-1, callbacks=[keeper])
last = "checkpoints/last.ckpt"
batches = torch.utils.data.DataLoader(torch.randn(4000, 16), 4)
trainer.fit(Model(), batches, ckpt_path=last if os.path.exists(last) else None)
"""
TRANSFORMERS = """
import sys, torch, transformers

class Keeper(transformers.TrainerCallback):
    kept = []
    def on_step_end(self, arguments, *_, **__):
        self.kept.append(torch.ones(8192, device=arguments.device))

config = transformers.GPT2Config(vocab_size=64, n_positions=8, n_embd=16, n_layer=1, n_head=2)
arguments = transformers.TrainingArguments(
    "checkpoints", max_steps=int(sys.argv[1]), save_steps=4, save_total_limit=2, report_to=[]
)
rows = [{"input_ids": row, "labels": row} for row in torch.randint(64, (8000, 8))]
model = transformers.GPT2LMHeadModel(config)
trainer = transformers.Trainer(model, arguments, train_dataset=rows, callbacks=[Keeper()])
trainer.train()
trainer.save_model("final")
"""


@pytest.fixture(scope="module", params=[LIGHTNING, TRANSFORMERS], ids=["lightning", "transformers"])
def trained(request, framework_bin, tmp_path_factory):
    trainer = Trainer(tmp_path_factory.mktemp("trained"), is_real=True)
    trainer.plant({"fit.py": request.param})
    trainer.run_plainly(framework_bin / "python", "fit.py", 12)
    return trainer, snapshot(trainer.folder)


@pytest.mark.parametrize(
    ("words", "status"),
    [
        ("check", 1),
        ("explain", 1),
        ("peak", 0),
        ("peak --device=nullcuda", 0),
        ("bisect --fresh", 0),
    ],
)
def test_the_folder_stays_byte_for_byte(trained, real_release, words, status):
    trainer, before = trained
    options = [f"--torch={real_release}", "--steps=60", "--min-steps=30", "--timeout=300"]
    options += [f"--with={name}" for name in ("lightning", "transformers", "accelerate")]
    answer = trainer.json(*words.split(), *options, "fit.py", "--", 10_000, status=status)
    assert trainer.files() == before
    earlier = {name for name in before if name.startswith("checkpoints/")}
    assert len(earlier & set(trainer.undone(answer))) >= 3, "it must have rotated them away"
