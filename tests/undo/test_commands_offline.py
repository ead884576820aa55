"""Once nullcuda's made-up values are read back, nothing goes to another machine.

Both machines are network namespaces of the test's own, joined to nothing but each other.
"""

import json
import shutil
import subprocess
import sys

import pytest

pytestmark = [pytest.mark.long, pytest.mark.real_torch]

HERE, THERE = "192.0.2.1", "192.0.2.2"
SERVER = """
import socket, sys, threading
def serve(line):
    line.sendall(b"data")
    while data := line.recv(99): print(data.decode(), flush=True)
listener = socket.create_server((sys.argv[1], 8000))
print(flush=True)
while True: threading.Thread(target=serve, args=[listener.accept()[0]]).start()
"""
TRAINS = f"""
import contextlib, socket, sys, time, torch
def connect(host="{THERE}", port=8000): return socket.create_connection((host, port))
early = connect(); early.sendall(b"download"); assert early.recv(4) == b"data"
model = torch.nn.Linear(256, 256, bias=False).cuda()
optimizer = torch.optim.Adam(model.parameters())
def train(steps):
    for _ in range(steps):
        loss = model(torch.ones(4, 256, device="cuda")).sum()
        loss.backward(); optimizer.step(); loss.item()
"""
CONNECTS, SENDS = "connect().sendall(b'weights')", "early.sendall(b'weights')"
RETRIES = f"while True:\n    with contextlib.suppress(OSError): {CONNECTS}\n    time.sleep(600)"


@pytest.fixture
def networked(real_trainer, real_release, namespace):
    """The user, whose `uploaded()` gives all that the other machine has got."""
    from torchleak import nullcuda
    from torchleak.environments.cache import use_environment

    if reason := nullcuda.why_unavailable(None) or (not shutil.which("ip") and "needs ip"):
        pytest.skip(reason)
    with use_environment(real_release, "nullcuda"):  # installed while there is a network
        pass
    ours, theirs = namespace("--net"), namespace("--net")
    here, there = (["nsenter", "--target", pid, "--net"] for pid in (ours, theirs))
    if subprocess.run(
        [*here, *f"ip link add v0 type veth peer v0 netns {theirs}".split()]
    ).returncode:
        pytest.skip("needs a veth device")
    for inside, address in ((here, HERE), (there, THERE)):
        for words in (f"addr add {address}/24 dev v0", "link set v0 up", "link set lo up"):
            subprocess.run([*inside, "ip", *words.split()], check=True)
    trainer = real_trainer
    trainer.command = [*here, *trainer.command]
    trainer.options = "--device=nullcuda", f"--torch={real_release}"
    command = [*there, sys.executable, "-c", SERVER, THERE]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        server.stdout.readline()
        trainer.uploaded = lambda: server.kill() or set(server.stdout.read().split())
        yield trainer
        server.kill()


@pytest.mark.parametrize(
    ("words", "upload", "status"),
    [
        ("check train.py", CONNECTS, 125),
        ("check --keep-writes train.py", SENDS, 125),
        ("explain train.py", SENDS, 125),
        ("peak train.py", SENDS, 125),
        ("bisect train.py", CONNECTS, 0),
        ("watch -- python train.py", SENDS, 125),
        ("watch --keep-writes -- python train.py", RETRIES, 125),
    ],
    ids=lambda value: value if "train" in str(value) else "",
)
def test_an_upload_ends_the_run(networked, words, upload, status):
    networked.plant({"train.py": f"{TRAINS}train(1)\n{upload}\ntrain(10**9)"})
    command, *rest = words.split()
    networked.call(command, *networked.options, *rest, status=status)
    assert f"The program was ended: it turned to another machine ({THERE}" in networked.said
    assert (networked.uploaded(), networked.processes()) == ({"download"}, [])


@pytest.mark.parametrize("upload", [CONNECTS, RETRIES], ids=["raises", "retries"])
def test_peak_has_its_figure_when_the_upload_comes_after_the_training(networked, upload):
    networked.plant({"train.py": f"{TRAINS}train(5)\n{upload}"})
    answer = networked.json("peak", *networked.options, "train.py")
    assert (answer["fits"], answer["categories"]["optimizer"]) == (True, 2 * 256 * 256 * 4)
    assert "ended early: it turned to another machine" in json.dumps(answer["notes"])
    assert networked.uploaded() == {"download"}


def test_loopback_gloo_and_this_machines_own_address_are_unharmed(networked):
    source = f"""
train(1)
listener = socket.create_server(("", 0))
for host in ("127.0.0.1", "{HERE}"): connect(host, listener.getsockname()[1]).sendall(b"local")
torch.distributed.init_process_group("gloo")
for _ in range(10**9):
    train(1); torch.distributed.all_reduce(torch.ones(4))
"""
    networked.plant({"train.py": TRAINS + source})
    launcher = "python -m torch.distributed.run --master-addr=127.0.0.1 --nproc-per-node=2"
    options = *networked.options, "--steps=100", "--timeout=120"
    answer = networked.json("check", *options, "--", *launcher.split(), "train.py")
    assert len(answer["processes"]) == 2 and "was ended" not in networked.said
    assert networked.uploaded() == {"download"}
