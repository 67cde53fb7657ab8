"""Estimate each unfinished run's cost, and decide how many jobs (training processes) each device runs."""

import math
import statistics
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from rsrepro.host import SHARED_MEMORY_ADVICE, shared_memory_bytes
from rsrepro.launch.options import LaunchOptions
from rsrepro.runs.folder import Progress
from rsrepro.runs.requests import RunStatus
from rsrepro.splits.info import SplitInfo
from rsrepro.studies.recipe import Recipe
from rsrepro.studies.request import Request, RunSpec
from rsrepro.training.job import Resources
from rsrepro.training.schedule import Schedule
from rsrepro.utils import counted

PROCESS_BYTES = 600 * 2**20  # Python with torch and Ultralytics imported.
STATE_COPIES = 6  # Copies of a run's weights: its own, gradients, two moments, the EMA and the best EMA.

MAX_JOBS_PER_GPU = 3  # One job trains while another validates, which is mostly the host's work.
CORES_PER_GPU_JOB = 4
MAX_LANES = 3
CUDA_CONTEXT_BYTES = 500 * 10**6  # What a process takes of a card outside torch's allocator.
BATCHES_PER_LOADER = 5  # One that it is making, and two that wait, each also as a pinned copy.
LOADER_HEADROOM = 4  # Steps are timed on the plain path, and the fast one is up to three times as quick.

DAY_SECONDS = 24 * 3600
QUICK_TRIAL = "--seeds 2 --set epochs=2 --set imgsz=160 --set close_mosaic=1"
QUICK_TRIAL_IMAGES = 500


@dataclass(frozen=True)
class ModelProfile:
    """The time and memory that one model takes on one split with one recipe. It serves planning only."""

    step_seconds: float  # On the GPU, or on one core.
    step_bytes: int  # The peak of a training step or a validation batch.
    weight_bytes: int


@dataclass(frozen=True)
class ResourceEstimate:
    """What a job was measured to need. Batches are timed only where a GPU trains."""

    models: Mapping[str, ModelProfile] = field(default_factory=dict)  # By `variant_id`.
    process_bytes: int = PROCESS_BYTES
    batch_seconds: float = 0.0  # For one loader to make the slowest kind of batch.
    batch_bytes: int = 0  # Of the largest kind. `plan_workload` fills it in.
    fault: str = ""  # Why a model is missing.

    @property
    def step_bytes(self) -> int:
        """The memory of the largest step, since a cohort's runs take turns in the same memory."""
        return max((model.step_bytes for model in self.models.values()), default=0)

    @property
    def loader_bytes(self) -> int:
        return PROCESS_BYTES + BATCHES_PER_LOADER * self.batch_bytes


@dataclass(eq=False)
class PendingRun:
    """A run that is not final, with its cost, its progress, and the limits that earlier failures have put on it."""

    spec: RunSpec
    step_cost: float  # In any unit that is proportional to time.
    total_steps: int
    step: int = 0
    map50: float | None = None  # At its latest validation.
    largest_cohort: float = math.inf
    needs_whole_device: bool = False
    was_retried: bool = False

    @property
    def cost_left(self) -> float:
        return self.step_cost * max(self.total_steps - self.step, 1)  # The last validation is work too.

    def advance(self, progress: Progress | None) -> None:
        if progress:
            self.step, self.total_steps, self.map50 = progress.step, progress.total_steps, progress.map50


@dataclass(frozen=True)
class Workload:
    """The runs to train, the jobs that will train them, and any advice for the user."""

    runs: list[PendingRun]
    jobs: list[Resources]
    needs: ResourceEstimate
    cohort_state_bytes: list[int]  # What each cohort's runs hold between steps, and so its checkpoints' size.
    advice: list[str]


def plan_workload(
    request: Request,
    unfinished: Sequence[RunStatus],
    needs: ResourceEstimate,
    options: LaunchOptions,
    gpu_bytes: Mapping[str, int],
    cores: int,
    memory_bytes: int,
) -> Workload:
    """Plan for the GPUs whose free memory `gpu_bytes` gives by device, or for the CPU if it is empty."""
    usual_seconds = statistics.median([model.step_seconds for model in needs.models.values()] or [1.0])
    runs, state_bytes = [], Counter[str]()
    for run in unfinished:
        model = needs.models.get(run.spec.variant_id)
        total_steps = schedule_of(run.spec.recipe, request.split_of(run.spec)).total_steps
        runs.append(PendingRun(run.spec, model.step_seconds if model else usual_seconds, total_steps))
        runs[-1].advance(run.progress)
        state_bytes[run.spec.cohort_id] += STATE_COPIES * model.weight_bytes if model else 0
    states = sorted(state_bytes.values())
    needs = replace(needs, batch_bytes=max(largest_batch_bytes(run.spec.recipe) for run in unfinished))
    if gpu_bytes:
        jobs = gpu_jobs(options, gpu_bytes, needs, states[-1], cores, memory_bytes)
        jobs, advice = within_shared_memory(jobs, needs.batch_bytes)
        return Workload(runs, jobs, needs, states, advice)

    # This is rough. If memory runs out, the scheduler tries the runs again in smaller cohorts.
    job_bytes = needs.process_bytes + states[-1] + needs.step_bytes
    jobs = cpu_jobs(options, cores, fitting_in_memory=memory_bytes // job_bytes)
    jobs, advice = within_shared_memory(jobs, needs.batch_bytes)
    days = longest_share(runs, len(jobs)) / options.threads / DAY_SECONDS
    if needs.models and days >= 1:
        advice.append(_quick_trial_advice(request, days))
    if not options.jobs and len(jobs) < min(cores // options.threads, len(runs)):
        advice.append(
            f"A process needs about {job_bytes / 1e9:.1f} GB, so memory allows {len(jobs)} of them. "
            f"--threads {cores // len(jobs)} would use all {cores} cores."
        )
    return Workload(runs, jobs, needs, states, advice)


def largest_batch_bytes(recipe: Recipe) -> int:
    """Return the size of a validation batch, which has twice the images of a training batch and a margin."""
    return 2 * recipe.batch * (recipe.imgsz + 32) ** 2 * 3


def within_shared_memory(jobs: list[Resources], batch_bytes: int) -> tuple[list[Resources], list[str]]:
    """Leave each job the loaders whose batches fit in shared memory, which may be none, and say so."""
    free_bytes = shared_memory_bytes()
    # Each loader keeps two batches ready, and the job holds one more while it takes the next.
    fitting = max((free_bytes // len(jobs) // batch_bytes - 2) // 2, 0)
    if (wanted := max(job.workers for job in jobs)) <= fitting:
        return jobs, []
    advice = (
        f"Only {free_bytes / 1e6:,.0f} MB of shared memory is free, so a job gets {counted(fitting, 'loader')} and not "
        f"{wanted}, which slows training. {SHARED_MEMORY_ADVICE}"
    )
    return [replace(job, workers=min(job.workers, fitting)) for job in jobs], [advice]


def schedule_of(recipe: Recipe, split: SplitInfo) -> Schedule:
    """Return a recipe's schedule on a split. With `fraction`, the true subset may differ by a few images."""
    return Schedule(recipe, max(round(split.train_images * (recipe.train_fraction or recipe.fraction)), 1))


def cost_left(runs: Iterable[PendingRun]) -> float:
    return sum(run.cost_left for run in runs)


def longest_share(runs: Sequence[PendingRun], jobs: int) -> float:
    """Compute the cost of the busiest job. That is at least the costliest run's, since one job trains a whole run."""
    return max([cost_left(runs) / jobs, *(run.cost_left for run in runs)])


def cpu_jobs(options: LaunchOptions, cores: int, fitting_in_memory: int) -> list[Resources]:
    """Give each core a job, as far as memory allows. A job has no loader, since the cores have no time to spare."""
    count = options.jobs or max(min(cores // options.threads, fitting_in_memory), 1)
    return [options.resources()] * count


def gpu_jobs(
    options: LaunchOptions,
    free_bytes: Mapping[str, int],
    needs: ResourceEstimate,
    state_bytes: int,
    cores: int,
    memory_bytes: int,
) -> list[Resources]:
    """Size jobs, lanes and loaders to fit the cards and their host.

    Args:
        options: What the user chose, which is kept.
        free_bytes: Each GPU's free memory, by device.
        needs: What the models and their batches were measured to take.
        state_bytes: What the runs of the largest cohort hold between steps.
        cores: The host's usable cores.
        memory_bytes: The host's usable memory.

    Returns:
        Each job's resources. Every GPU's first job comes before any GPU's second.
    """
    # Each lane's graphs hold a step's memory. A warm-up for validation, or a run on the plain path, needs its own.
    full_job_bytes = CUDA_CONTEXT_BYTES + state_bytes + (MAX_LANES + 1) * needs.step_bytes
    host_job_bytes = needs.process_bytes + (CORES_PER_GPU_JOB - 1) * needs.loader_bytes
    host_allows = min(cores // CORES_PER_GPU_JOB, memory_bytes // host_job_bytes) // len(free_bytes)
    jobs = {
        device: options.jobs or max(min(MAX_JOBS_PER_GPU, host_allows, free // full_job_bytes), 1)
        for device, free in free_bytes.items()
    }
    job_count = sum(jobs.values())
    loaders = _loaders(needs, cores // job_count, memory_bytes // job_count)

    def job_on(device: str) -> Resources:
        share = max(free_bytes[device] // jobs[device] - CUDA_CONTEXT_BYTES, 1)
        lanes = (share - state_bytes) // max(needs.step_bytes, 1) - 1
        return replace(
            options.resources(device),
            workers=loaders if options.workers is None else options.workers,
            lanes=options.lanes or max(min(lanes, MAX_LANES), 1),
            gpu_bytes=share,
        )

    return [job_on(device) for turn in range(max(jobs.values())) for device in jobs if turn < jobs[device]]


def _loaders(needs: ResourceEstimate, cores: int, memory_bytes: int) -> int:
    """Count the loaders that keep the quickest model fed, within one job's cores and memory."""
    step_seconds = min((model.step_seconds for model in needs.models.values()), default=math.inf)
    wanted = math.ceil(LOADER_HEADROOM * needs.batch_seconds / step_seconds)
    return max(min(wanted, cores - 1, (memory_bytes - needs.process_bytes) // needs.loader_bytes), 1)


def _quick_trial_advice(request: Request, days: float) -> str:
    most_images = max(split.train_images for split in request.splits.values())
    fraction = max(round(QUICK_TRIAL_IMAGES / most_images, 2), 0.01)
    trial = f"{QUICK_TRIAL} --set fraction={fraction}" if fraction < 0.5 else QUICK_TRIAL
    rounded = f"{days:.1f}" if days < 10 else f"{days:,.0f}"
    return (
        f"On this CPU the job will take roughly {rounded} days. It needs a GPU. "
        f"For a quick trial, press Ctrl-C and add: {trial}"
    )
