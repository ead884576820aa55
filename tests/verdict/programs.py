"""Programs whose answer is known, from what they do. `scripts/record_traces.py` records them.

Each has the answer, and for a fault its counter and bytes a step; for `bounded`, its plateau.
"""

from textwrap import dedent, indent
from typing import NamedTuple

KIB, MIB = 1 << 10, 1 << 20


class Known(NamedTuple):
    source: str
    verdict: str
    counter: str | None = None
    size: int | None = None
    options: tuple[str, ...] = ("--budget=3",)


SET_UP = """\
import collections, functools, gc, os, time, torch
net = torch.nn.Linear(12, 3)
adam = torch.optim.SGD(net.parameters(), lr=1e-3)
def train():
    adam.zero_grad()
    error = net(torch.ones(2, 12)).abs().sum()
    error.backward()
    adam.step()
    return error
kept, history = [], []
"""


def program(text):
    return SET_UP + dedent(text)


def training(body, before=""):
    return (
        f"{SET_UP}{before}\nfor n in range(10**8):\n    error = train()\n{indent(body, '    ')}\n"
    )


RING = "ring = [torch.ones(30_000)]; ring.append(ring)"
LOG = "history.append({'step': n, 'error': error.item()})"
ON_THE_GPU = ("--budget=3", "--device=nullcuda")

KNOWN = {
    "healthy": Known(training("pass"), "clean"),
    "log": Known(training(LOG), "clean"),
    "leak": Known(training("kept.append(bytearray(5000))"), "leak", "heap", 5088),
    "small_leak_beside_a_log": Known(
        training(f"kept.append(bytearray(40)); {LOG}"), "leak", "heap", 140
    ),
    "cycle": Known(training(RING), "cycle", "heap", 120_500),
    "cycle_beside_a_log": Known(training(f"{RING}; {LOG}"), "cycle", "heap", 120_500),
    "leak_and_cycle": Known(
        training(f"{RING}; kept.append(bytearray(5000))"), "leak", "heap", 5088
    ),
    "descriptors": Known(
        training("n % 10 or kept.append(os.dup(1))"),
        "leak",
        "descriptors",
        options=("--steps=600",),
    ),
    "rare_leak": Known(
        training("n % 300 or kept.append(torch.ones(600_000))"), "leak", "heap", 8000
    ),
    "replay_buffer": Known(
        training("buffer.append(torch.ones(5000))", "buffer = collections.deque(maxlen=30_000)"),
        "bounded",
        size=585 * MIB,
    ),
    "leak_beside_a_replay_buffer": Known(
        training(
            "buffer.append(torch.ones(5000)); kept.append(bytearray(2000))",
            "buffer = collections.deque(maxlen=30_000)",
        ),
        "leak",
        "heap",
        2088,
    ),
    "memo_that_fills": Known(
        training("table(n)", "table = functools.lru_cache(400)(lambda n: torch.ones(4000))"),
        "bounded",
        size=400 * 16_500,
    ),
    "memo_of_a_list_that_grows": Known(
        training("shared().append(bytearray(5000))", "shared = functools.lru_cache(8)(list)"),
        "leak",
        "heap",
        5088,
    ),
    "dataset_cache": Known(
        program("""
            class Images(torch.utils.data.Dataset):
                def __init__(self): self.decoded = {}
                def __len__(self): return 5000
                def __getitem__(self, index):
                    if index not in self.decoded:
                        time.sleep(0.01)
                        self.decoded[index] = torch.ones(2500)
                    return self.decoded[index]
            for epoch in range(9):
                for batch in torch.utils.data.DataLoader(Images(), 2, shuffle=True): train()
        """),
        "bounded",
        size=5000 * 10_500,
    ),
    "dataset_that_keeps_every_read": Known(
        program("""
            class Images(torch.utils.data.Dataset):
                def __len__(self): return 5000
                def __getitem__(self, index):
                    time.sleep(0.01)
                    kept.append(torch.ones(2500))
                    return kept[-1]
            for epoch in range(9):
                for batch in torch.utils.data.DataLoader(Images(), 2, shuffle=True): train()
        """),
        "leak",
        "heap",
        21_000,
    ),
    "outputs_of_an_epoch": Known(
        program("""
            for epoch in range(10**6):
                outputs = []
                for batch in range(90): train(); outputs.append(torch.ones(9000))
        """),
        "clean",
    ),
    "leak_under_outputs": Known(
        program("""
            for epoch in range(10**6):
                outputs = []
                for batch in range(90):
                    train(); outputs.append(torch.ones(9000)); kept.append(bytearray(3000))
        """),
        "leak",
        "heap",
        90 * 3088,
    ),
    "outputs_of_validation": Known(
        program("""
            for epoch in range(10**6):
                for batch in range(40): train()
                outputs = []
                with torch.no_grad():
                    for batch in range(40): outputs.append(net(torch.ones(3000, 12)))
                del outputs
        """),
        "clean",
    ),
    "validation_too_long_to_fit": Known(
        program("""
            for epoch in range(10**6):
                for batch in range(40): train()
                outputs = []
                with torch.no_grad():
                    for batch in range(10**8):
                        outputs.append(net(torch.ones(3000, 12))); time.sleep(0.005)
                del outputs
        """),
        "leak",
        "heap",
        36_500,
    ),
    "trials_keep_their_models": Known(
        program("""
            for trial in range(500):
                for batch in range(60): train(); time.sleep(0.03)
                kept.append(torch.ones(10**6))
        """),
        "leak",
        "heap",
        4 * 10**6,
        ("--steps=80",),
    ),
    "short_test_pass": Known(
        program("""
            for n in range(300): train()
            for n in range(7): net(torch.ones(12)); kept.append(torch.ones(200_000))
        """),
        "clean",
    ),
    "short_lived_children": Known(
        program("""
            for n in range(40):
                train()
                if not os.fork():
                    for _ in range(7): net(torch.ones(12)); kept.append(bytearray(900))
                    os._exit(0)
                os.wait()
        """),
        "clean",
        options=("--budget=60",),
    ),
    "data_then_plain_work": Known(
        program("""
            for n in range(400): kept.append(torch.ones(5000))
            for n in range(100): torch.stack(kept[n : n + 4]).sum()
        """),
        "clean",
    ),
    "leak_then_a_slight_loop": Known(
        program("""
            for n in range(2000): kept.append(torch.ones(5000))
            for n in range(30): torch.ones(1)
        """),
        "inconclusive",
    ),
    "predictions_kept_then_a_slight_loop": Known(
        program("""
            for n in range(2000): kept.append(net(torch.ones(2000, 12)).detach())
            for n in range(30): torch.ones(1)
        """),
        "leak",
        "heap",
        24_400,
    ),
    "busy_after_healthy_steps": Known(
        program("""
            for n in range(200): train()
            sum(iter(int, 1))
        """),
        "inconclusive",
        options=("--budget=3", "--timeout=6"),
    ),
    "two_experiments": Known(
        program("""
            for n in range(400): kept.append(torch.ones(5000))
            for n in range(400): torch.ones(5000)
        """),
        "leak",
        "heap",
        20_400,
    ),
    "leak_then_a_look_at_all_objects": Known(
        program("""
            total = 0
            for n in range(400): total = total + net(torch.ones(500, 12)).sum()
            for thing in gc.get_objects()[:3000]: torch.is_tensor(thing)
        """),
        "leak",
        "heap",
    ),
    "stranded_beside_a_log": Known(
        program("""
            for n in range(8):
                block = torch.empty(100 << 20, dtype=torch.uint8, device="cuda")
                del block
                kept.append(torch.empty(2 << 20, dtype=torch.uint8, device="cuda"))
                history.append(torch.empty(98 << 20, dtype=torch.uint8, device="cuda"))
            history.clear()
            for n in range(10**8): history.append(train().item())
        """),
        "fragmentation",
        "device_reserved",
        options=ON_THE_GPU,
    ),
    "device_fills": Known(
        training("kept.append(torch.empty(1 << 26, device='cuda'))"),
        "leak",
        "device_allocated",
        256 * MIB,
        ON_THE_GPU,
    ),
    "holes": Known(
        "import torch\nmeans = []\n"
        "for n in range(1200): means.append(torch.full((500, 600), 0.5).mean(dim=0))\n",
        "fragmentation",
        "resident",
        options=(),
    ),
}
