"""Growth that is no fault, and faults that are late, rare or hidden."""

import sys

import pytest

NATIVE = "libc.malloc(24)"


@pytest.fixture
def loop(project, check):
    def run(body, *options, before="", steps=10**9, **more):
        source = (
            "import collections, ctypes, functools\nfrom parts import *\nlibc = ctypes.CDLL(None)\n"
            f"{before}\nfor n in range({steps}):\n    train()\n    {body}\n"
        )
        project({"train.py": source})
        return check("train.py", "--python", sys.executable, *options, **more)

    return run


LONGER = ("--steps", "2400")


@pytest.mark.parametrize("entry", ["n / 3", "{'step': n, 'loss': n / 3}", "f'step {n} is done'"])
def test_logged_values_pass_with_their_rate(loop, entry):
    answer = loop(f"kept.append({entry})", limits=LONGER)
    assert (answer["code"], answer["verdict"]) == (0, "clean")
    assert "reach 1 GiB after" in answer["reason"]


def test_a_one_off_jump_does_not_turn_a_log_into_a_leak(loop):
    body = "kept.append({'loss': n / 3}); n == 200 and libc.malloc(2_000_000)"
    assert loop(body, limits=("--steps", "900"))["code"] == 0


@pytest.mark.parametrize(("more", "code"), [("pass", 0), (NATIVE, 1)])
def test_a_frameworks_own_records_pass(loop, more, code):
    record = "class Task:\n  def __init__(self): self.samples, self.name = [0.5, len], object()"
    assert (
        loop(f"n % 4 or kept.append(Task()); {more}", before=record, limits=LONGER)["code"] == code
    )


@pytest.mark.parametrize("body", [f"kept.append(n / 3); {NATIVE}", "kept.append(bytearray(8))"])
def test_a_small_block_is_found_beside_a_log(loop, body):
    assert loop(body, limits=LONGER)["verdict"] == "leak"


@pytest.mark.parametrize(
    ("before", "body"),
    [
        ("buffer = collections.deque(maxlen=10_000)", "buffer.append(bytearray(5000))"),
        ("load = functools.lru_cache(10_000)(lambda n: bytearray(5000))", "load(n)"),
    ],
)
def test_a_container_with_a_limit_is_bounded(loop, before, body):
    answer = loop(body, before=before)
    assert (answer["code"], answer["verdict"]) == (0, "bounded")
    assert answer["plateau_bytes"] == pytest.approx(51e6, rel=0.1)


@pytest.mark.parametrize(
    ("limit", "body"),
    [
        (10_000, "buffer.append(block := bytearray(5000)); kept.append(block)"),
        (10_000, "buffer.append(bytearray(5000)); kept.append(bytearray(5000))"),
        (10**12, "buffer.append(bytearray(5000))"),
    ],
    ids=["held twice", "beside a leak", "never fits"],
)
def test_a_limit_excuses_nothing_else(loop, limit, body):
    assert loop(body, before=f"buffer = collections.deque(maxlen={limit})")["verdict"] == "leak"


@pytest.mark.parametrize(("size", "code"), [("30KiB", 0), ("10KiB", 1)])
def test_tolerate_sets_the_limit(loop, size, code):
    answer = loop("keep()", "--tolerate", size, leak=True)
    assert (answer["code"], answer["bytes_per_step"]) == (code, pytest.approx(20_000, rel=0.05))


def test_a_leak_says_what_it_means(loop):
    answer = loop("keep(); time.sleep(0.002)", leak=True)
    assert 0 < answer["bytes_per_hour"] <= 3600 / 0.002 * answer["bytes_per_step"]
    assert answer["steps_until_full"] > 1000
    assert answer["peak_host_bytes"] is not None


@pytest.mark.parametrize(
    ("body", "rate"), [("n % 700 or keep(7_000_000)", 10_000), ("n > 4000 and keep(2000)", 2_000)]
)
def test_a_rare_or_late_leak_is_found_within_the_budget(loop, body, rate):
    answer = loop(body, leak=True, limits=("--budget", "60"))
    assert (answer["verdict"], answer["bytes_per_step"]) == ("leak", pytest.approx(rate, rel=0.25))


def test_min_steps_is_kept_or_the_verdict_is_inconclusive(loop):
    limits = ("--budget", "0.01", "--min-steps", "400")
    assert loop("n > 200 and keep()", leak=True, limits=limits)["verdict"] == "leak"
    short = loop("pass", steps=100, limits=limits)
    assert (short["code"], short["verdict"]) == (125, "inconclusive")
    assert "only 100 of the 400 steps" in short["reason"]


def test_clean_says_what_it_could_not_have_seen(loop):
    assert "starts after step 200" in " ".join(loop("pass")["notes"])


@pytest.mark.parametrize(("size", "verdict"), [(30, "clean"), (90_000, "cycle")])
def test_only_garbage_that_the_collector_cannot_feel_is_a_cycle(loop, size, verdict):
    ring = f"rings = [[bytearray({size})] for _ in range({1 + 9000 // size})]"
    assert loop(f"{ring}; [ring.append(ring) for ring in rings]")["verdict"] == verdict


@pytest.mark.parametrize("leak", [False, True])
def test_a_scenarios_leak_shows_under_a_sawtooth(project, check, leak):
    source = """
        from parts import keep
        pending = []
        def step():
            keep(1000)
            pending.append(bytearray(60_000))
            if len(pending) == 600: pending.clear()
    """
    project({"flush.py": source})
    answer = check("flush.py", "--python", sys.executable, leak=leak, limits=("--budget", "60"))
    assert answer["code"] == int(leak)
    assert answer["bytes_per_step"] == pytest.approx(1080 * leak, rel=0.1)
