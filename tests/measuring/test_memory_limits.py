import pytest

from torchleak.measuring.process_tree import cgroup_limits
from torchleak.measuring.request import Request
from torchleak.support.units import MIB
from torchleak.sweep.parallel import judge_all
from torchleak.targets.catalogue import catalogued


@pytest.mark.parametrize(
    ("membership", "files", "limit"),
    [
        (
            "0::/slurm/job_7/step_0\n",
            {"slurm/job_7/step_0/memory.max": "max", "slurm/job_7/memory.max": "4096"},
            4096,
        ),
        (
            "4:memory:/a/b\n3:cpu,cpuacct:/c\n0::/\n",
            {"memory/a/b/memory.limit_in_bytes": "900", "memory/a/memory.limit_in_bytes": "500"},
            500,
        ),
        ("0::/docker/4f2a\n", {"memory.max": "700"}, 700),
        ("0::/mine\n", {"mine/memory.max": "max", "theirs/memory.max": "1"}, None),
    ],
    ids=["on an ancestor", "version 1", "under the host's name", "none"],
)
def test_the_tightest_cgroup_limit(tmp_path, membership, files, limit):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in {"proc/self/cgroup": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert min(cgroup_limits(tmp_path), default=None) == limit


def test_a_system_without_cgroups(tmp_path):
    assert not list(cgroup_limits(tmp_path))


def test_parallel_jobs_share_the_cap_and_one_that_needs_more_runs_alone(project, monkeypatch):
    monkeypatch.setattr("torchleak.measuring.request.default_memory_cap", lambda: 200 * MIB)
    (project.folder / "repro" / "large.py").write_text(
        "import time\n"
        "VARIANTS = ('150', '1')\n"
        "def setup(variant):\n"
        "    with open('started', 'a') as log: print(variant, file=log)\n"
        "    ballast = b'x' * (int(variant) << 20)\n"
        "    time.sleep(0.5 if len(ballast) < 1e8 else 1.5)\n"
        "def step(): pass\n"
    )
    requests = [Request(catalogued("large"), variant=variant) for variant in ("150", "1")]
    records = list(judge_all("2.8.0", requests, 2))
    assert [(r.variant, r.has_value, r.settings) for r in records] == [
        ("1", True, ""),
        ("150", True, ""),
    ]
    assert sorted((project.folder / "started").read_text().split()) == ["1", "150", "150"]
