"""A real Slurm of one node, on 127.0.0.1, with its own configuration, state and ports.

It needs Debian's slurmctld, slurmd and slurm-client, and keeps no accounts, so sacct fails.
"""

import getpass
import os
import shutil
import socket
import subprocess
from contextlib import ExitStack, contextmanager

from sweep.tiny_project import wait_until

CORES = 4
CONFIGURATION = """
ClusterName=torchleak
SlurmctldHost=localhost(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser={user}
SlurmdUser={user}
AuthType=auth/none
CredType=cred/none
# A requeued job waits for its credential to expire.
AuthInfo=cred_expire=5
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_interval=1
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
SlurmdParameters=config_overrides
ReturnToService=2
GresTypes=gpu
NodeName=node NodeHostname=localhost NodeAddr=127.0.0.1 CPUs={cores} RealMemory=16000 Gres=gpu:1
PartitionName=DEFAULT Nodes=node
PartitionName=main Default=YES
PartitionName=spare PreemptMode=CANCEL
PartitionName=urgent PriorityTier=2 PreemptMode=OFF
PartitionName=short MaxTime=5
PartitionName=closed State=DOWN
"""


def slurm(*command):
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()


@contextmanager
def running_cluster(folder):
    """SLURM_CONF must already name `folder`/slurm.conf."""
    path = os.pathsep.join([*os.get_exec_path(), "/usr/sbin"])
    programs = {name: shutil.which(name, path=path) for name in ("slurmctld", "slurmd", "sbatch")}
    assert all(programs.values()), "apt-get install slurmctld slurmd slurm-client"
    with socket.create_server(("127.0.0.1", 0)) as a, socket.create_server(("127.0.0.1", 0)) as b:
        ports = [each.getsockname()[1] for each in (a, b)]
    text = CONFIGURATION.format(folder=folder, ports=ports, user=getpass.getuser(), cores=CORES)
    (folder / "slurm.conf").write_text(text)
    (folder / "gres.conf").write_text("Name=gpu File=/dev/zero\n")  # to be allotted, never used
    for name in ("state", "spool"):
        (folder / name).mkdir()
    with ExitStack() as held:
        daemons = []
        for name, *flags in (["slurmctld"], ["slurmd", "-N", "node"]):
            log = held.enter_context((folder / f"{name}.log").open("w"))
            daemon = subprocess.Popen([programs[name], "-D", *flags], stdout=log, stderr=log)
            held.enter_context(daemon)
            held.callback(daemon.terminate)
            daemons.append(daemon)

        def is_up():
            assert all(daemon.poll() is None for daemon in daemons), f"see the logs in {folder}"
            return slurm("sinfo", "--noheader", "--partition=main", "--format=%T") == "idle"

        wait_until(is_up)
        yield daemons
