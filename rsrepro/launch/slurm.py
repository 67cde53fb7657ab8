"""Submit a request as a Slurm job array with one task per cohort, and find which jobs are still in the queue."""

import math
import shutil
import signal
import subprocess
import uuid
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import submitit
from submitit.core.utils import FailedJobError

from rsrepro.errors import UserError
from rsrepro.launch.launcher import Launcher
from rsrepro.launch.options import DEFAULT_SLURM_MEMORY, LaunchOptions, Observer, SlurmOptions
from rsrepro.launch.pool import Stopped
from rsrepro.records import Record, read_checksummed, write_checksummed
from rsrepro.runs.folder import RunFolder
from rsrepro.runs.requests import RunStatus, save_request, statuses
from rsrepro.runs.stages import next_round
from rsrepro.studies.request import Request
from rsrepro.workspace import Workspace

SQUEUE_TIMEOUT_SECONDS = 20
WARNING_SECONDS = 120  # Before its time limit, for a job to finish its step and checkpoint.
MAX_REQUEUES = 1000

MakeObserver = Callable[[Workspace, Request], Observer]


class Submission(Record):
    """The record of one submitted job array and of the job that measures after it."""

    name: str  # The jobs' name in Slurm. It is unique, where their numbers may repeat on another cluster.
    runs_by_job: dict[str, tuple[str, ...]]
    measuring_job: str | None = None

    @property
    def array_id(self) -> str:
        return next(iter(self.runs_by_job)).partition("_")[0]


@dataclass(frozen=True)
class QueuedJob:
    """One of our jobs, as `squeue` lists it."""

    id: str
    state: str  # Slurm's, such as RUNNING.
    place: str  # Its node, or why it waits.
    run_ids: tuple[str, ...]  # Empty for the job that measures.


def submit(
    workspace: Workspace,
    request: Request,
    options: LaunchOptions,
    slurm: SlurmOptions,
    observer: Observer | None = None,
    node_observer: MakeObserver | None = None,
    *,
    dry_run: bool = False,
    retries: bool = True,
) -> Submission | None:
    """Submit the runs that are neither final nor queued, and then a job that measures sizes and speeds.

    Args:
        workspace: It must be at the same path on the nodes.
        request: The runs that are wanted.
        options: How each task uses its node.
        slurm: What each task asks Slurm for.
        observer: Receives the progress of the checks on this machine.
        node_observer: Makes the observer that each task writes its log with.
        dry_run: Only tell the observer what would be trained.
        retries: Train failed runs again.

    Returns:
        The submission, or None if nothing had to be submitted.
    """
    observer, slurm = observer or Observer(), slurm.for_devices(options.devices)
    request = request if slurm.gpus else request.without_amp()
    if not dry_run and not shutil.which("sbatch"):
        raise UserError("--slurm needs Slurm's sbatch, which is not on this machine's PATH.")
    with Launcher(workspace, observer=observer) as launcher:
        try:
            request = next_round(workspace, launcher.identify(request), retries=retries)
            observer.on_start(request, [f"the Slurm partition {slurm.partition}"])
            if dry_run:
                return None
            specs = request.run_specs()
            asked = [run.spec for run in statuses(workspace, specs) if retries or run.state != "failed"]
            unfinished = launcher.check(request, asked)
        except Stopped:
            raise KeyboardInterrupt from None
    save_request(workspace, request)

    jobs = [job for job in queued_jobs(workspace) if job.state != "COMPLETING"]
    queued = {run_id for job in jobs for run_id in job.run_ids}
    if already := sum(run.spec.id in queued for run in unfinished):
        observer.on_note(f"{already} of the runs are in the queue already.")
    cohorts = _by_cohort([run for run in unfinished if run.spec.id not in queued])
    if not cohorts and (jobs or not any(map(_is_unmeasured, statuses(workspace, specs)))):
        return None

    later = replace(slurm, extras=[each for each in slurm.extras if not each.lstrip("-").startswith("dependency")])
    job = _NodeJob(workspace, request, replace(options, devices=() if slurm.gpus else ("cpu",)), node_observer, later)
    name = f"rsrepro-{uuid.uuid4().hex[:8]}"
    executor = _executor(workspace, name, slurm)
    try:
        tasks = executor.map_array(job, cohorts) if cohorts else []
        submission = Submission(name=name, runs_by_job={t.job_id: ids for t, ids in zip(tasks, cohorts, strict=True)})
        _save_submission(workspace, submission)
        if tasks:  # The array has waited for the user's own dependency, if there is one.
            executor = _executor(workspace, name, slurm, dependency=f"afterany:{submission.array_id}")
        submission = submission.model_copy(update={"measuring_job": executor.submit(job, ()).job_id})
    except FailedJobError as error:
        raise UserError(f"Slurm refused the job. {str(error).strip()}") from error
    _save_submission(workspace, submission)
    return submission


def queued_jobs(workspace: Workspace) -> list[QueuedJob]:
    """Ask Slurm which of this workspace's jobs are waiting or running."""
    records = (read_checksummed(path, Submission, path.stem) for path in workspace.slurm.glob("rsrepro-*.json"))
    submissions = {submission.name: submission for submission in records if submission}
    if not submissions:
        return []
    command = ["squeue", "--noheader", "--array", "--format=%j|%i|%T|%R", f"--name={','.join(submissions)}"]
    try:
        answer = subprocess.run(command, capture_output=True, text=True, timeout=SQUEUE_TIMEOUT_SECONDS)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise UserError("Slurm's queue cannot be read from here: squeue is missing or does not answer.") from error
    if answer.returncode:
        raise UserError(f"Slurm's queue cannot be read: {answer.stderr.strip()}")
    rows = sorted(line.split("|", 3) for line in answer.stdout.splitlines())
    return [
        QueuedJob(job, state, place, submissions[name].runs_by_job.get(job, ())) for name, job, state, place in rows
    ]


@dataclass(frozen=True)
class _NodeJob(submitit.helpers.Checkpointable):
    """The work of one Slurm task. It trains the runs that it is called with, or measures if there are none.

    In a screen, the job that would measure submits the next round instead, until there is none.
    """

    workspace: Workspace
    request: Request
    options: LaunchOptions
    make_observer: MakeObserver | None
    slurm: SlurmOptions | None = None  # For the next round of a screen.

    def __call__(self, run_ids: tuple[str, ...]) -> None:
        workspace, request = self.workspace, self.request
        observer = self.make_observer(workspace, request) if self.make_observer else None
        launcher = Launcher(workspace, self.options, observer)
        with launcher, launcher.stop.on_signals(signal.SIGUSR2), suppress(Stopped):
            if run_ids:
                # The data is checked again here: the job may have waited for days.
                launcher.train(request, launcher.check(request, [s for s in request.run_specs() if s.id in run_ids]))
            elif self.slurm and next_round(workspace, request).seed_counts != request.seed_counts:
                submit(workspace, request, self.options, self.slurm, observer, self.make_observer, retries=False)
            else:
                launcher.measure(request)
        # SIGUSR2 warns of the time limit or of pre-emption. Now that the work is saved, submitit may requeue the job.
        # SIGTERM alone is scancel, or a pre-emption that Slurm requeues itself.
        if signal.SIGUSR2 in launcher.stop.signals:
            signal.raise_signal(signal.SIGUSR2)
        if failed := [run_id for run_id in run_ids if RunFolder.of(workspace, run_id).state() == "failed"]:
            raise RuntimeError(f"These runs failed: {', '.join(failed)}. `rsrepro status` says why.")


def _executor(workspace: Workspace, name: str, slurm: SlurmOptions, **own: str) -> submitit.SlurmExecutor:
    """Make an executor, without each default that one of the user's extras replaces. sbatch would refuse both."""
    extras = slurm.sbatch_options
    asks_for_gpus = any(key.startswith("gpus") for key in extras)
    cpus = None if "cpus_per_gpu" in extras else extras.get("cpus_per_task", slurm.cpus)
    executor = submitit.SlurmExecutor(workspace.slurm / name, max_num_timeout=MAX_REQUEUES)
    executor.update_parameters(
        job_name=name,
        partition=slurm.partition,
        # Unlike --gpus-per-node, --gres is understood by every Slurm.
        gres=f"gpu:{slurm.gpus}" if slurm.gpus and not asks_for_gpus else None,
        cpus_per_task=cpus,
        # With no count, srun starts as many copies of a task as the cores of a whole node allow.
        **({} if any(key.startswith("ntasks") for key in extras) else {"ntasks_per_node": 1}),
        mem=None if slurm.sets_memory else slurm.memory or DEFAULT_SLURM_MEMORY,
        time=math.ceil(slurm.seconds / 60),
        account=slurm.account,
        signal_delay_s=WARNING_SECONDS,
        stderr_to_stdout=True,
        srun_args=["--ntasks=1", *([f"--cpus-per-task={cpus}"] if cpus else [])],  # Slurm 22.05 does not pass them on.
        additional_parameters=({} if "no_requeue" in extras else {"requeue": True}) | extras | own,
    )
    return executor


def _save_submission(workspace: Workspace, submission: Submission) -> None:
    write_checksummed(workspace.slurm / f"{submission.name}.json", submission, submission.name)


def _is_unmeasured(run: RunStatus) -> bool:
    return run.state == "done" and not getattr(run.folder.cost(), "fps", None) and run.folder.weights("strict").exists()


def _by_cohort(runs: Sequence[RunStatus]) -> list[tuple[str, ...]]:
    cohorts = defaultdict(list)
    for run in sorted(runs, key=lambda run: run.spec.seed):
        cohorts[run.spec.cohort_id].append(run.spec.id)
    return list(map(tuple, cohorts.values()))
