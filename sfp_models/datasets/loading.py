"""Loading of batches in worker processes."""

from collections.abc import Iterator, Sequence

import cv2
import torch
from threadpoolctl import threadpool_limits
from torch.utils.data import DataLoader, Dataset

from polarrig.utils.arrays import FloatArray
from polarrig.utils.processes import open_worker_context

SAMPLE_INDEX_LIMIT = 2**62
"""Effectively infinite: the schedule, not the sampler, ends training."""


def load_batches(
    dataset: Dataset[dict[str, FloatArray]],
    batch_size: int,
    indices: Sequence[int],
    worker_count: int,
    device: torch.device,
) -> Iterator[dict[str, torch.Tensor]]:
    """Start loading the samples at `indices`, in batches that are ready to copy to `device`."""
    with open_worker_context(type(dataset).__module__) as context:
        loader = DataLoader(
            dataset,
            batch_size,
            sampler=indices,
            num_workers=worker_count,
            pin_memory=device.type == "cuda",
            worker_init_fn=_limit_worker_threads,
            multiprocessing_context=context if worker_count else None,
        )
        return iter(loader)


def _limit_worker_threads(_worker_id: int) -> None:
    """Limit NumPy and OpenCV to one thread. In a worker, torch limits only its own threads."""
    cv2.setNumThreads(1)
    threadpool_limits(1)
