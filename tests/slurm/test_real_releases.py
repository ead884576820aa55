import pytest
from sweep.tiny_project import Project

SCENARIOS = (
    "library_define_destroy",
    "sparse_csr_backward",
    "dlpack_empty_tensor",
    "cublas_stream_workspace",
)
SWEEP = ("--torch=2.8.0,2.16.0", "--verdicts-only", *(f"--scenario={name}" for name in SCENARIOS))


def verdicts(answer):
    return {
        (each["scenario"], each["variant"], each["device"], each["torch"]): each["verdict"]
        for each in answer["verdicts"]
    }


@pytest.mark.real_torch
def test_a_sweep_through_slurm_gives_the_verdicts_of_a_local_one(tmp_path, cluster):
    project = Project(tmp_path)
    local = verdicts(project.run(*SWEEP, "--results=local", timeout=1800))
    answer = project.run(*SWEEP, "--results=cluster", "--executor=slurm", timeout=1800)
    assert verdicts(answer) == local
    assert answer["measured"] == len(local) and len(cluster.jobs()) == 2
    assert {"leak", "clean"} <= set(local.values())
    assert {device for _, _, device, _ in local} == {"cpu", "nullcuda"}
