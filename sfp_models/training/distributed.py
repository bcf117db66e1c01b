"""The training device and, under torchrun, coordination with the other processes."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta

import torch
from torch import distributed

from polarrig.errors import PolarrigError
from sfp_models.networks.factory import select_device

_MAX_DEFAULT_LOADER_WORKERS = 8
_COLLECTIVE_TIMEOUT = timedelta(hours=12)
"""The other ranks may wait for hours while one rank caches a take."""


@dataclass(frozen=True)
class DistributedContext:
    """This process's rank and resources in a training run. Without torchrun it is the only rank."""

    device: torch.device
    rank: int
    world_size: int
    loader_worker_count: int
    """The number of processes that load samples for this rank."""
    mixed_precision: bool
    """Whether to compute in bfloat16, whose range makes loss scaling unnecessary."""
    clock: Callable[[], float]
    """Returns the time in seconds."""

    def __str__(self) -> str:
        device = "GPU" if self.device.type == "cuda" else "CPU"
        return f"the {device}" if self.world_size == 1 else f"{self.world_size} {device} processes"

    def autocast(self) -> torch.autocast:
        """Return a context manager that enables bfloat16 if `mixed_precision` is set."""
        return torch.autocast(self.device.type, torch.bfloat16, self.mixed_precision)

    def wait_for_all_ranks(self) -> None:
        """Block until every rank has called this method."""
        if self.world_size > 1:
            distributed.barrier()

    def all_reduce_max(self, *values: float) -> list[float]:
        """Return the element-wise maximum over all ranks, so that they make the same decisions.

        Args:
            *values: This rank's scalars. Every rank must pass the same count.
        """
        if self.world_size == 1:
            return list(values)
        tensor = torch.tensor(values, dtype=torch.float64, device=self.device)
        distributed.all_reduce(tensor, distributed.ReduceOp.MAX)
        return tensor.tolist()


@contextmanager
def join_process_group(
    loader_worker_count: int | None, mixed_precision: bool | None, clock: Callable[[], float]
) -> Iterator[DistributedContext]:
    """Select the device and, if torchrun started this process, join its process group.

    Args:
        loader_worker_count: None selects 0 on a CPU, where the network needs every core, and up
            to 8 on a GPU.
        mixed_precision: None enables it if the device supports bfloat16 in hardware.
        clock: Returns the time in seconds.

    Raises:
        PolarrigError: If this machine has fewer GPUs than processes.
    """
    device = select_device(int(os.environ.get("LOCAL_RANK", 0)))
    is_gpu = device.type == "cuda"
    rank, world_size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    if loader_worker_count is None:
        core_count = (os.cpu_count() or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        spare_core_count = max(core_count - 1, 0) if is_gpu else 0
        loader_worker_count = min(_MAX_DEFAULT_LOADER_WORKERS, spare_core_count)
    if is_gpu:
        if device.index >= (gpu_count := torch.cuda.device_count()):
            raise PolarrigError(
                f"Local rank {device.index} has no GPU, because this machine has {gpu_count}. "
                f"Run torchrun with --nproc-per-node {gpu_count}."
            )
        torch.cuda.set_device(device)
        torch.backends.cudnn.benchmark = True  # The shapes are the same in every step.
    if world_size > 1:
        distributed.init_process_group("nccl" if is_gpu else "gloo", timeout=_COLLECTIVE_TIMEOUT)
    if mixed_precision is None:
        mixed_precision = _has_native_bfloat16(device)
    yield DistributedContext(device, rank, world_size, loader_worker_count, mixed_precision, clock)
    # This must not run after an error: NCCL would wait for the other ranks, which wait for this
    # one. Once this process has reported the error and exited, torchrun stops them.
    if world_size > 1:
        distributed.destroy_process_group()


def _has_native_bfloat16(device: torch.device) -> bool:
    """Exclude emulated bfloat16, which is several times slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.cpu._is_avx512_bf16_supported()
