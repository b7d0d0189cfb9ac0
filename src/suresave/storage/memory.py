"""How much host memory is really free."""

import os
import platform
import re
import sys

from suresave.storage.os import system

# A thread takes a stack and a malloc arena out of the address space, not only its buffer.
_ADDRESS_SPACE_FOR_THREADS_BYTES = 1 << 30
_MEMORY_FOR_THREADS_BYTES = 128 << 20
# WSL has been seen to refuse pinned memory from 500 MB on, whatever the machine has.
_PINNABLE_UNDER_WSL_BYTES = 128 << 20


def free_bytes() -> int:
    """The least of what the machine, the container and the address-space limit leave."""
    import psutil  # which takes a tenth as long as loading 150 MB, and a load does without

    machine = psutil.virtual_memory().available
    rooms = (machine, system.container_free_bytes(), system.spare_address_space_bytes())
    return max(0, min(room for room in rooms if room is not None))


def is_starved() -> bool:
    """Whether to do without extra threads and their buffers."""
    return lacks_address_space() or free_bytes() < _MEMORY_FOR_THREADS_BYTES


def lacks_address_space() -> bool:
    """For extra threads."""
    spare = system.spare_address_space_bytes()
    return spare is not None and spare < _ADDRESS_SPACE_FOR_THREADS_BYTES


def pinnable_bytes() -> int:
    """How much this process may pin for a GPU, and still leave room for a DataLoader's batches."""
    import psutil

    if "microsoft" in platform.release().lower() or os.path.exists("/dev/dxg"):  # any WSL kernel
        return _PINNABLE_UNDER_WSL_BYTES // local_rank_count()
    # Windows lets a GPU have half of the memory at most.
    return psutil.virtual_memory().total // (4 if os.name == "nt" else 2) // local_rank_count()


def local_rank_count() -> int:
    """How many ranks on this machine may be about to claim the same free memory.

    In doubt it errs high, which only makes a background save block for longer.
    """
    if count := _number_in("LOCAL_WORLD_SIZE", "LOCAL_SIZE"):  # torchrun, DeepSpeed
        return count
    ranks = _world_size()
    tasks_here = _number_in("OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS") or _slurm_tasks_here()
    if tasks_here:  # each of which may have started several ranks
        tasks = _number_in("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_NTASKS") or ranks
        return tasks_here * -(-ranks // tasks)
    # mp.spawn and Lightning do not say. They start a rank for each GPU that they see.
    cuda = sys.modules.get("torch.cuda")
    gpus: int = cuda.device_count() if cuda and cuda.is_initialized() else 0
    return min(ranks, gpus) if gpus > 1 else ranks


def _world_size() -> int:
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return int(distributed.get_world_size())
    return _number_in("WORLD_SIZE") or 1


def _slurm_tasks_here() -> int:
    """The most on any node, from a list such as "4(x2),3"."""
    for name in ("SLURM_STEP_TASKS_PER_NODE", "SLURM_NTASKS_PER_NODE", "SLURM_TASKS_PER_NODE"):
        if counts := re.findall(r"(?:^|,)(\d+)", os.environ.get(name, "")):
            return max(map(int, counts))
    return 0


def _number_in(*variables: str) -> int:
    values = (os.environ.get(name, "") for name in variables)
    return next((int(value) for value in values if value.isdecimal()), 0)


def usable_cpu_count() -> int:
    affinity = getattr(os, "sched_getaffinity", None)
    return len(affinity(0)) if affinity else os.cpu_count() or 1
