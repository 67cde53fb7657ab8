"""Against a real Slurm of one node, which listens on loopback only."""

import getpass
import shutil
import socket
import subprocess

import pytest

from benchmarks.kills import final_weights, job_command
from rsrepro.launch.slurm import queued_jobs
from rsrepro.runs.folder import list_runs
from tests.cli.invoking import rsrepro
from tests.launch.processes import checkpoints, states, wait_until

SLURMCTLD, SLURMD = (shutil.which(name) or shutil.which(name, path="/usr/sbin") for name in ("slurmctld", "slurmd"))
pytestmark = pytest.mark.skipif(not (SLURMCTLD and SLURMD and shutil.which("sbatch")), reason="Slurm is not installed")

CONFIG = """
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
SlurmUser={user}
SlurmdUser={user}
AuthType=auth/none
CredType=cred/none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
KillWait=300
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
NodeName=localhost NodeAddr=127.0.0.1 CPUs=1 RealMemory=4000
PartitionName=main Nodes=localhost Default=YES State=UP
PartitionName=closed Nodes=localhost State=DOWN
"""


def slurm(*command):
    return subprocess.run(command, capture_output=True, text=True).stdout.strip()


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("slurm")
    with socket.create_server(("127.0.0.1", 0)) as first, socket.create_server(("127.0.0.1", 0)) as second:
        ports = first.getsockname()[1], second.getsockname()[1]
    (folder / "slurm.conf").write_text(CONFIG.format(folder=folder, ports=ports, user=getpass.getuser()))
    (folder / "spool").mkdir()
    with pytest.MonkeyPatch.context() as patch, (folder / "daemons.log").open("w") as log:
        patch.setenv("SLURM_CONF", str(folder / "slurm.conf"))
        commands = [SLURMCTLD, "-D"], [SLURMD, "-D", "-N", "localhost"]
        daemons = [subprocess.Popen(command, stdout=log, stderr=log) for command in commands]

        def is_up():
            assert all(daemon.poll() is None for daemon in daemons), (folder / "daemons.log").read_text()
            return slurm("sinfo", "--noheader", "--partition=main", "--format=%T") == "idle"

        try:
            wait_until(is_up)
            yield
            slurm("scancel", f"--user={getpass.getuser()}")
            wait_until(lambda: not slurm("squeue", "--noheader"))
        finally:
            for daemon in daemons:
                daemon.terminate()
                daemon.wait()


def submit(workspace, *options):
    return rsrepro(*job_command(workspace, "--slurm-cpus=1", "--slurm-mem=3G", *options)[3:])


def test_an_array_has_a_task_per_cohort_with_the_resources_asked_for(cluster, workspace):
    options = ["--slurm=closed", "--seeds=3", "--slurm-time=1h30m", "--slurm-account=lab", "--slurm-option=comment=a b"]
    code, output = submit(workspace, *options)
    assert (code, "Submitted 6 runs" in output) == (0, True), output
    jobs = queued_jobs(workspace)
    assert sorted(len(job.run_ids) for job in jobs) == [0, 2, 2, 2]
    name = next(workspace.slurm.glob("*.json")).stem
    asked = slurm("squeue", "--noheader", "--array", f"--name={name}", "--format=%l %c %m %a %k")
    assert asked.splitlines() == ["1:30:00 1 3G lab a b"] * 4
    assert "NtasksPerN:B:S:C=1:" in slurm("scontrol", "show", "job", jobs[0].id)
    assert " --ntasks=1 " in next(workspace.slurm.glob("*/*_submission.sh")).read_text()
    shown = rsrepro("status", "--workspace", workspace.root).output
    assert all(job.id in shown for job in jobs)

    code, output = submit(workspace, *options)
    assert "6 of the runs are in the queue already" in output
    assert len(queued_jobs(workspace)) == 4


def test_a_users_sbatch_options_take_the_place_of_ours_but_measuring_still_waits_for_training(cluster, workspace):
    earlier = slurm("sbatch", "--parsable", "--partition=closed", "--output=/dev/null", "--wrap=true")
    options = ["--slurm=closed", "--slurm-option=mem-per-cpu=2G", f"--slurm-option=dependency=afterok:{earlier}"]
    code, output = rsrepro(*job_command(workspace, "--slurm-cpus=1", *options)[3:])
    assert code == 0, output
    measuring, training = sorted(queued_jobs(workspace), key=lambda job: len(job.run_ids))
    asked = [slurm("squeue", "--noheader", f"--job={job.id}", "--format=%m %E") for job in (training, measuring)]
    assert asked[0].startswith(f"2G afterok:{earlier}")
    assert asked[1].startswith(f"2G afterany:{training.id.partition('_')[0]}")
    assert "Give the memory once" in submit(workspace, *options).output
    assert "cannot set job-name" in submit(workspace, "--slurm=closed", "--slurm-option=job-name=mine").output


def test_a_refusal_is_passed_on(cluster, workspace):
    code, output = submit(workspace, "--slurm=absent")
    assert (code, "invalid partition" in output.lower()) == (2, True)


def test_a_job_that_is_requeued_cancelled_and_submitted_again_ends_with_a_local_runs_weights(
    cluster, workspace, undisturbed
):
    def task():
        return next(job for job in queued_jobs(workspace) if job.run_ids)

    def is_training():
        return list(states(workspace).values()) == ["running"] * 2

    assert submit(workspace, "--slurm=main").code == 0
    wait_until(is_training)
    slurm("scancel", "--signal=USR2", task().id)  # As Slurm warns of the time limit, or of pre-emption.
    wait_until(lambda: task().state == "PENDING")
    saved = [path.stat().st_mtime_ns for path in checkpoints(workspace)]
    assert len(saved) == 2

    # A requeued job waits two minutes. It must not start in the second that it ended, or its node refuses it.
    slurm("scontrol", "update", f"JobId={task().id}", "StartTime=now+3")
    wait_until(is_training)
    slurm("scancel", *(job.id for job in reversed(queued_jobs(workspace))))
    wait_until(lambda: not queued_jobs(workspace))
    assert set(states(workspace).values()) == {"pending"}
    assert all(path.stat().st_mtime_ns > before for path, before in zip(checkpoints(workspace), saved, strict=True))

    assert submit(workspace, "--slurm=main").code == 0
    wait_until(lambda: not queued_jobs(workspace))
    assert final_weights(workspace) == undisturbed
    assert all(folder.cost() for folder in list_runs(workspace))
    # Speeds are timed again if the machine was busy, as it may be beside other tests.
    is_timed = all(folder.cost().fps for folder in list_runs(workspace))
    output = submit(workspace, "--slurm=main").output
    assert ("Submitted" in output, "nothing to submit" in output) == (False, is_timed)
