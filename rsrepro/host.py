"""Find the cores, the memory and the shared memory that this process may use."""

import os
import shutil
import sys
from pathlib import Path

import psutil

SHARED_MEMORY_ADVICE = "In Docker, start the container with --shm-size=8g or --ipc=host."

_SHARED_MEMORY = Path("/dev/shm")
_CGROUPS, _OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def usable_cores() -> int:
    """Count the cores that this process may use, within any limit of a container or of Slurm."""
    process = psutil.Process()
    limits = [len(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else os.cpu_count() or 1]
    # Version 2 of control groups keeps a quota and its period in one file, and version 1 in two.
    old_quotas, old_periods = (_cgroup_limits("cpu", f"cpu.cfs_{name}_us") for name in ("quota", "period"))
    quotas = _cgroup_limits("", "cpu.max") + [q + p for q, p in zip(old_quotas, old_periods, strict=True)]
    limits += [max(quota // period, 1) for quota, period in quotas if quota > 0]
    if granted := os.environ.get("SLURM_CPUS_PER_TASK"):
        limits.append(int(granted))
    return min(limits)


def usable_memory_bytes() -> int:
    """Return the memory that is free, within any limit of a container or of Slurm."""
    cgroups = _cgroup_limits("", "memory.max") + _cgroup_limits("memory", "memory.limit_in_bytes")
    limits = [psutil.virtual_memory().available, *(limit for (limit,) in cgroups)]
    per_node, per_core = (int(os.environ.get(f"SLURM_MEM_PER_{unit}", 0)) for unit in ("NODE", "CPU"))
    if granted_mib := per_node or per_core * usable_cores():
        limits.append(granted_mib * 2**20)
    return min(limits)


def shared_memory_bytes() -> int:
    """Return the room in which loaders can hand over batches. Only Linux keeps that apart from other memory."""
    if sys.platform != "linux":
        return usable_memory_bytes()
    return shutil.disk_usage(_SHARED_MEMORY).free if _SHARED_MEMORY.is_dir() else 0


def _cgroup_limits(controller: str, name: str) -> list[list[int]]:
    """Read a limit of our control group and of those above it. Version 2 has the controller ""."""
    own = Path()
    for line in _lines(_OWN_CGROUPS):
        _, controllers, group = line.split(":", 2)
        if controller in controllers.split(","):
            own = Path(group.lstrip("/"))
    lines = [line for group in (own, *own.parents) for line in _lines(_CGROUPS / controller / group / name)]
    return [list(map(int, line.split())) for line in lines if not line.startswith("max")]


def _lines(path: Path) -> list[str]:
    return path.read_text(encoding="utf-8").splitlines() if path.exists() else []
