import os

import pytest
from slurm.one_node import running_cluster, slurm
from sweep.tiny_project import project, wait_until

__all__ = ["project"]


@pytest.fixture(scope="session")
def daemons(tmp_path_factory):
    folder = tmp_path_factory.mktemp("slurm")
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):  # nothing may lead to another cluster
            if name.startswith(("SLURM_", "SBATCH_", "SQUEUE_", "SCANCEL_", "SINFO_")):
                patch.delenv(name)
        patch.setenv("SLURM_CONF", str(folder / "slurm.conf"))
        with running_cluster(folder) as started:
            yield started


class Cluster:
    """The jobs that were submitted during one test."""

    def __init__(self):
        self._earlier = set(self._ids("all"))

    def jobs(self, states="all"):
        return [job for job in self._ids(states) if job not in self._earlier]

    def live(self):
        return self.jobs("pending,running,completing")

    def _ids(self, states):
        return slurm("squeue", "--noheader", f"--states={states}", "--sort=i", "-o", "%i").split()


@pytest.fixture(autouse=True)
def cluster(daemons):
    cluster = Cluster()
    yield cluster
    if live := cluster.live():
        slurm("scancel", "--quiet", *live)
    wait_until(lambda: not cluster.live())
