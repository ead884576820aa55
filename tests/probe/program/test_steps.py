"""The step is found from what a program does, wherever its loop lives."""

import sys
from pathlib import Path

import pytest

both = pytest.mark.parametrize("leak", [False, True], ids=["healthy", "leaking"])
ENGINES = {
    "optimizer": "for _ in range(900): train(); keep()",
    "optimizer, with accumulation": """
for n in range(900):
    torch.autograd.backward(model()); keep(5_000)
    if n % 4 == 3: optimizer.step()""",
    "optimizer, two in turn": """
critic = torch.optim.SGD()
for _ in range(900):
    train(); torch.autograd.backward(model()); critic.step(); keep()""",
    "optimizer, under outputs dropped in each epoch": """
for _ in range(9):
    outputs = []
    for _ in torch.utils.data.DataLoader(range(90)):
        train(); outputs.append(bytearray(90_000)); keep()""",
    "optimizer, under outputs dropped in short epochs": """
for _ in range(12):
    outputs = []
    for _ in range(37): train(); outputs.append(bytearray(400_000)); keep()""",
    "backward": "for _ in range(900): torch.autograd.backward(model()); keep()",
    "model": "criterion = torch.nn.Module()\nfor _ in range(900): criterion(model()); keep()",
    "model, whose method is one call": """
class Talker(torch.nn.Module):
    def generate(self):
        cache = []
        for _ in range(30): cache.append(bytearray(9_000)); self()
talker = Talker()
for _ in range(900): talker.generate(); keep()""",
    "batch": "for _ in torch.utils.data.DataLoader(range(900)): keep()",
}


def assert_verdict(answer, leak, source, rate=20_000):
    assert (answer["code"], answer["step_source"]) == (int(leak), source), answer
    assert answer["bytes_per_step"] == pytest.approx(rate * leak, rel=0.1)


@both
@pytest.mark.parametrize("name", ENGINES)
def test_the_loop_is_in_another_module(project, check, name, leak):
    project(
        {"engine.py": f"from parts import *\n{ENGINES[name]}", "app/__main__.py": "import engine"}
    )
    assert_verdict(check("--", "python", "-m", "app", leak=leak), leak, name.partition(",")[0])


@both
def test_a_leak_in_validation_is_told_by_its_own_steps(project, check, leak):
    engine = """
        from parts import *
        for _ in range(6):
            for _ in torch.utils.data.DataLoader(range(20)): train()
            outputs = []
            for _ in torch.utils.data.DataLoader(range(30)):
                model(); keep()
                if not LEAK: outputs.append(bytearray(50_000))
            del outputs
    """
    project({"engine.py": engine, "main.py": "import engine"})
    answer = check("main.py", "--python", sys.executable, leak=leak)
    assert_verdict(answer, leak, "model" if leak else "optimizer")


@both
def test_a_shell_script_prepares_and_then_trains(project, check, leak):
    prepare = "import torch\nrows = []\nfor _ in range(300): rows.append(bytes(9000))\nmax(rows)"
    train = "from parts import *\nfor _ in range(10**8): train(); keep()"
    project({"prepare.py": prepare, "train.py": train})
    project({"run.sh": "python prepare.py\npython train.py\ntouch finished"})
    answer = check("--", "bash", "run.sh", leak=leak)
    assert_verdict(answer, leak, "optimizer")
    assert [(p["role"], p["rank"]) for p in answer["processes"]] == [("main", None)]
    assert answer["loop_line"] == 2
    assert not Path("finished").exists()


@pytest.mark.parametrize("method", ["spawn", "fork"])
def test_each_rank_has_its_own_verdict(project, check, method):
    source = f"""
        import multiprocessing
        from parts import *
        def work(rank, barrier):
            os.environ["RANK"] = str(rank)
            while True:
                barrier.wait(); train()
                if rank: keep()
        if __name__ == "__main__":
            context = multiprocessing.get_context("{method}")
            barrier = context.Barrier(2)
            for rank in range(2): context.Process(target=work, args=(rank, barrier)).start()
            while context.active_children(): time.sleep(0.01)
    """
    project({"ranks.py": source})
    answer = check("--", "python", "ranks.py", leak=True)
    assert_verdict(answer, True, "optimizer")
    ranks = [
        (p["rank"], p["verdict"] == "leak") for p in answer["processes"] if p["role"] == "rank"
    ]
    assert ranks == [(0, False), (1, True)]


@pytest.mark.parametrize(
    ("option", "source", "rate"),
    [
        (["--step", "backward"], "backward", 20_000),
        (["--step", "engine:Fit.epoch"], "function", 100_000),
        (["--loop", "engine.py:5"], "loop", 100_000),
    ],
)
def test_the_user_names_the_step(project, check, option, source, rate):
    engine = """\
        from parts import *
        class Fit:
            def epoch(self): [(train(), keep()) for _ in range(5)]
        def fit():
            while True: Fit().epoch()
    """
    project({"engine.py": engine})
    answer = check(*option, "--", "python", "-c", "import engine; engine.fit()", leak=True)
    assert_verdict(answer, True, source, rate)


SERVER = """
    import http.server
    from parts import *
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            model(); keep()
            self.send_response(200); self.end_headers()
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    with open("port", "w") as file: file.write(str(server.server_port))
    server.serve_forever()
"""
CLIENT = """
    import http.client, time
    time.sleep(0.2)
    for _ in range(120):
        connection = http.client.HTTPConnection("127.0.0.1", int(open("port").read()))
        connection.request("GET", "/"); connection.getresponse().read()
"""


@both
def test_a_server_is_measured_under_its_traffic(project, check, leak):
    project({"server.py": SERVER, "client.py": CLIENT})
    answer = check("--drive", "python client.py", "--", "python", "server.py", leak=leak)
    assert_verdict(answer, leak, "model")


@pytest.mark.parametrize(
    ("words", "verdict", "cause"),
    [
        (["--", "true"], "error", "started no Python"),
        (["--", "python", "-c", "pass"], "error", "never imported torch"),
        (["--", "python", "-c", "import torch; exit(3)"], "error", "exited with code 3"),
        (["--", "python", "-c", "import torch; 1 / 0"], "error", "ZeroDivisionError"),
        (["--", "python", "-c", "import torch"], "inconclusive", "no step was found"),
        (["--step", "parts:nope", "--", "python", "-c", "import parts"], "error", "has no nope"),
        (["--timeout", "3", "--", "python", "server.py"], "inconclusive", "waited for requests"),
        (["--drive", "exit 7", "--", "python", "server.py"], "error", "exited with code 7"),
        (
            ["--timeout", "3", "--", "python", "-c", "import torch\nwhile 1: 0"],
            "inconclusive",
            "busy",
        ),
        (
            ["--timeout", "3", "--", "python", "-c", "from parts import *\ntime.sleep(99)"],
            "error",
            "hung",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_command_without_steps_gets_the_cause(project, check, words, verdict, cause):
    project({"server.py": SERVER})
    answer = check(*words)
    assert (answer["code"], answer["verdict"]) == (125, verdict), answer
    assert cause in answer["reason"]


@pytest.mark.parametrize(
    ("words", "advice"),
    [
        ([], "give a command after --"),
        (["--", "no-such-launcher"], "was not found"),
        (["--", "parts.py"], "put python before it"),
        (["--step", "epoch", "--", "python"], "MODULE:FUNCTION"),
        (["--loop", "parts.py:2", "--", "python"], "it has none"),
    ],
)
def test_a_wrong_command_line_is_a_usage_error(project, check, words, advice):
    answer = check(*words)
    assert (answer["code"], answer["stderr"].count("\n")) == (2, 1)
    assert advice in answer["stderr"]


SET_UP = {
    "a dataset reads lines": """
class Rows:
    def __init__(self):
        self.rows = []
        for line in (n for n in range(3000)): self.rows.append(bytearray(9000))
data = Rows()""",
    "a while loop fills a table": """
table, n = {}, 0
while n < 3000: n += 1; setattr(torch, f"entry{n}", bytearray(9000))""",
    "features are computed": """
features = []
for _ in range(900): model(); features.append(bytearray(9000))
data = torch.utils.data.DataLoader(features)""",
}


@both
@pytest.mark.parametrize("name", SET_UP)
def test_set_up_that_grows_is_no_step(project, check, name, leak):
    engine = "from parts import *\ndef fit():\n  for _ in range(900): train(); keep()"
    project({"engine.py": engine, "main.py": f"from engine import *\n{SET_UP[name]}\nfit()"})
    assert_verdict(check("--", "python", "main.py", leak=leak), leak, "optimizer")


def test_a_warm_up_does_not_excuse_what_inference_gathers(project, check):
    source = """
        from parts import *
        for _ in range(20): model()
        outputs = []
        for _ in range(300): model(); outputs.append(bytearray(20_000))
        torch.utils.data.DataLoader(outputs)
    """
    project({"main.py": source})
    assert_verdict(check("--", "python", "main.py"), True, "model")


def test_set_up_that_never_ends_gives_no_verdict(project, check):
    source = """
        from parts import *
        rows = []
        for _ in range(10**6): rows.append(bytearray(900)); time.sleep(0.001)
        torch.utils.data.DataLoader(rows)
    """
    project({"main.py": source})
    answer = check("--", "python", "main.py")
    assert (answer["verdict"], "preparing its data" in answer["reason"]) == ("inconclusive", True)
