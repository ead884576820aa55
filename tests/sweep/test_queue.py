"""Which of Slurm's reasons for a pending job are worth waiting out."""

import pytest

from torchleak.sweep.slurm.queue import QueuedJob

NEVER = """AccountNotAllowed AssocMaxCpuPerNode AssocMaxGRESPerJob BadConstraints InvalidAccount
InvalidQOS MaxMemPerLimit PartitionTimeLimit QOSMaxMemoryPerNode QOSMaxWallDurationPerJobLimit
QOSMinCpuNotSatisfied QOSMinGRES QOSNotAllowed"""
IN_TIME = """AssocGrpGRES AssocMaxJobsLimit MaxCpuPerAccount None PartitionDown PartitionNodeLimit
Priority QOSMaxGRESPerUser QOSMaxNodePerUserLimit ReqNodeNotAvail Resources"""


@pytest.fixture(autouse=True)
def commands(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("SBATCH_PARTITION", raising=False)
    return tmp_path


@pytest.mark.parametrize("reason", [*NEVER.split(), *IN_TIME.split()])
def test_only_a_job_that_breaks_a_limit_by_itself_is_hopeless(reason):
    assert QueuedJob("7", "PENDING", reason).is_hopeless({}) == (reason in NEVER.split())
    assert not QueuedJob("7", "PENDING", reason).is_hopeless({"partition": "a,b"})
    assert not QueuedJob("7", "RUNNING", reason).is_hopeless({})


@pytest.mark.parametrize(
    "storage", ["accounting_storage/slurmdbd", "accounting_storage/none", "(null)"]
)
def test_an_account_is_invalid_only_on_a_cluster_that_keeps_them(commands, storage):
    (commands / "scontrol").write_text(f"#!/bin/sh\necho 'AccountingStorageType   = {storage}'")
    (commands / "scontrol").chmod(0o755)
    assert QueuedJob("7", "PENDING", "InvalidAccount").is_hopeless({}) == ("dbd" in storage)
