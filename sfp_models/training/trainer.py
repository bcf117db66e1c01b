"""The training loop of one stage, which runs in one process or in each of torchrun's."""

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from copy import deepcopy
from dataclasses import asdict, dataclass
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch._dynamo.exc import TorchDynamoException
from torch.nn.parallel import DistributedDataParallel
from torch.utils.tensorboard import SummaryWriter

from polarrig.errors import PolarrigError
from polarrig.utils.progress import show_progress_bar
from sfp_models.checkpoints import TrainingRun, load_checkpoint
from sfp_models.datasets.device_samples import DeviceBatcher
from sfp_models.datasets.frame_pool import FramePool, WindowDataset
from sfp_models.datasets.loading import SAMPLE_INDEX_LIMIT, load_batches
from sfp_models.datasets.samples import SampleDataset
from sfp_models.networks.layers import Batch
from sfp_models.recipes import TrainingSchedule
from sfp_models.training.distributed import DistributedContext
from sfp_models.training.muon import MuonAdamW
from sfp_models.training.tasks import TrainingTask

logger = logging.getLogger(__name__)

_CHECKPOINTS_PER_STAGE = 8
_MAX_CHECKPOINT_INTERVAL_S = 600
_VALIDATION_PIXEL_BUDGET = {"cpu": 2**21, "cuda": 2**25}
"""The pixels that one validation pass may process. On a CPU, that is 128 frames of 128 px."""
_MIN_VALIDATION_FRAME_COUNT = 32
_MAX_VALIDATION_BATCH_SIZE = 32
"""Validation takes whole crops in float32, so it needs more memory for each sample."""
_STEPS_PER_SYNCHRONIZATION = {"cpu": 1, "cuda": 16}
"""Reading a loss or agreeing on the time waits for a GPU, which idles until the next launch."""
_POOL_MEMORY_FRACTION = 0.65
"""The fraction of the GPU's free memory that holds frames. The rest is for the activations."""


@dataclass
class TrainingProgress:
    """The state of one stage's schedule. The field names are checkpoint keys."""

    completed_fraction: float = 0.0
    """The completed fraction of the schedule, from 0 to 1."""
    samples: int = 0
    """The number of samples that all ranks have trained on."""
    seconds: float = 0.0
    """The elapsed training time."""
    best_error: float = math.inf
    """The lowest validation error, in degrees for stage 1 and in millimetres for stage 2."""


class Trainer:
    """Trains one stage, resuming from its last checkpoint if the run has one.

    Args:
        run: The run, which supplies the recipe and receives the checkpoints.
        task: The stage's network, already on `context.device`.
        training_set: The samples to train on.
        validation_set: The samples that select the best weights.
        context: This process's device and rank.
    """

    def __init__(
        self,
        run: TrainingRun,
        task: TrainingTask,
        training_set: SampleDataset,
        validation_set: SampleDataset,
        context: DistributedContext,
    ) -> None:
        self.run = run
        self.task = task
        self.training_set = training_set
        self.validation_set = validation_set
        self.context = context
        self.schedule: TrainingSchedule = getattr(run.info.recipe, task.stage)
        optimizer_class = MuonAdamW if self.schedule.optimizer == "muon" else torch.optim.Adam
        self.optimizer = optimizer_class(task.network.parameters(), lr=self.schedule.learning_rate)
        self.progress = TrainingProgress()
        self._unsaved_best_checkpoint: dict[str, Any] | None = None
        self._compute_output_loss: Callable[..., torch.Tensor] = task.network.compute_loss
        if (path := run.get_last_checkpoint_path(task.stage)).exists():
            checkpoint = load_checkpoint(path)
            task.network.load_state_dict(checkpoint["weights"])
            self.optimizer.load_state_dict(checkpoint["optimizer"])
            self.progress = TrainingProgress(**checkpoint["progress"])

    def train_stage(
        self, on_status: Callable[[str], None], *, is_fine_tuning: bool
    ) -> TrainingProgress:
        """Run the rest of the schedule, validating and saving checkpoints periodically.

        Args:
            on_status: Receives one line for each checkpoint, on rank 0 only.
            is_fine_tuning: Whether the network starts from another run's weights. They are
                validated first, and remain the best checkpoint unless training lowers the error.

        Raises:
            PolarrigError: If the loss diverges, the GPU runs out of memory, or the validation
                frames have no labels.
        """
        progress, context, stage = self.progress, self.context, self.task.stage
        # Once stage 2 has been trained on stage 1's normals, stage 1 must not change.
        is_frozen = stage == "normals" and self.run.get_last_checkpoint_path("body").exists()
        if progress.completed_fraction >= 1 or is_frozen:
            logger.info("The %s stage needs no further training.", stage)
            return progress
        logger.info("Training the %s stage from sample %d.", stage, progress.samples)
        network = self.task.network
        module = DistributedDataParallel(network) if context.world_size > 1 else network
        try:
            if is_fine_tuning and not progress.samples:
                self._validate_initial_weights(on_status)
            batches = self._open_training_batches()
            if context.device.type == "cuda":
                first_batch = next(batches)
                self._compile_step(module, first_batch)
                batches = chain([first_batch], batches)
            start_time_s = context.clock() - progress.seconds
            with show_progress_bar(f"Training {stage}", 100) as advance:
                advance(int(100 * progress.completed_fraction))
                while progress.completed_fraction < 1:
                    losses = self._train_until_checkpoint(module, batches, start_time_s, advance)
                    self._validate_and_save(losses, on_status)
        except torch.OutOfMemoryError as error:
            raise PolarrigError(
                f"The GPU ran out of memory with a batch size of {self.schedule.batch}. "
                f"Stop other processes that use it, or lower --set {stage}.batch or --size."
            ) from error
        return progress

    def _open_training_batches(self) -> Iterator[Batch]:
        """Continue this rank's samples. On a GPU, load the frames first and augment them there."""
        context, worker_count = self.context, self.context.loader_worker_count
        indices = range(
            self.progress.samples + context.rank, SAMPLE_INDEX_LIMIT, context.world_size
        )
        if context.device.type == "cpu":
            return self._load_batches(self.training_set, self.schedule.batch, indices, worker_count)
        torch.cuda.empty_cache()  # Returns the previous stage's pool.
        memory_bytes = int(_POOL_MEMORY_FRACTION * torch.cuda.mem_get_info(context.device)[0])
        windows = WindowDataset(self.training_set)
        pool = FramePool(windows, indices, context.device, memory_bytes, worker_count)
        return DeviceBatcher(self.training_set, pool, self.schedule.batch).generate_batches(indices)

    def _compile_step(self, module: torch.nn.Module, batch: Batch) -> None:
        """Compile the networks and the loss before the schedule's clock starts."""
        logger.info("Compiling the %s stage.", self.task.stage)
        for network in self.task.list_networks():
            network.compile(dynamic=False)
        self._compute_output_loss = torch.compile(self._compute_output_loss, dynamic=False)
        module.train()
        try:
            for completed_fraction in (0, 1):  # Stage 2's inputs differ between these.
                self._compute_loss(module, batch, completed_fraction).backward()
        except TorchDynamoException as error:  # As without Triton or a C compiler.
            logger.warning("Training is slower, because torch.compile failed: %s", error)
            torch.compiler.set_stance("force_eager")

    def _train_until_checkpoint(
        self,
        module: torch.nn.Module,
        batches: Iterator[Batch],
        start_time_s: float,
        advance: Callable[[int], None],
    ) -> dict[int, float]:
        """Train until a checkpoint is due. Return each step's loss, keyed by the sample count."""
        progress, minutes = self.progress, self.run.info.minutes
        checkpoint_count = int(progress.completed_fraction * _CHECKPOINTS_PER_STAGE)
        due_fraction = (checkpoint_count + 1) / _CHECKPOINTS_PER_STAGE
        due_seconds = progress.seconds + _MAX_CHECKPOINT_INTERVAL_S
        losses: dict[int, float] = {}
        module.train()
        while progress.completed_fraction < due_fraction and progress.seconds < due_seconds:
            previous_percent = int(100 * progress.completed_fraction)
            new_losses = self._train_until_synchronization(module, batches, due_fraction)
            losses |= new_losses
            elapsed_s = self.context.clock() - start_time_s
            total_loss = sum(new_losses.values())
            progress.seconds = self._all_reduce_unless_diverged(elapsed_s, loss=total_loss)
            if minutes:
                progress.completed_fraction = min(1, progress.seconds / (60 * minutes))
            advance(int(100 * progress.completed_fraction) - previous_percent)
        return losses

    def _train_until_synchronization(
        self, module: torch.nn.Module, batches: Iterator[Batch], due_fraction: float
    ) -> dict[int, float]:
        """Queue several steps, then wait for their losses, which are keyed by the sample count."""
        progress, losses = self.progress, {}
        for _ in range(_STEPS_PER_SYNCHRONIZATION[self.context.device.type]):
            loss = self._train_on_batch(module, next(batches))
            progress.samples += self.schedule.batch * self.context.world_size
            losses[progress.samples] = loss
            if not self.run.info.minutes:
                sample_count = self.schedule.epochs * len(self.training_set)
                progress.completed_fraction = min(1, progress.samples / sample_count)
            if progress.completed_fraction >= due_fraction:
                break
        return dict(zip(losses, torch.stack([*losses.values()]).tolist(), strict=True))

    def _train_on_batch(self, module: torch.nn.Module, batch: Batch) -> torch.Tensor:
        fraction = self.progress.completed_fraction
        self.optimizer.param_groups[0]["lr"] = self.schedule.compute_learning_rate(fraction)
        loss = self._compute_loss(module, batch, fraction)
        self.optimizer.zero_grad()
        loss.backward()
        with self.context.autocast():  # For Muon's matrix products; the weights stay float32.
            self.optimizer.step()
        return loss.detach()

    def _compute_loss(
        self, module: torch.nn.Module, batch: Batch, completed_fraction: float
    ) -> torch.Tensor:
        with self.context.autocast():
            output = module(self.task.prepare_inputs(batch, completed_fraction))
        return self._compute_output_loss(output, batch)

    def _all_reduce_unless_diverged(self, value: float, *, loss: float) -> float:
        """Return the maximum `value` over the ranks. All raise if any `loss` is not finite."""
        diverged, value = self.context.all_reduce_max(not math.isfinite(loss), value)
        if diverged:
            stage = self.task.stage
            path = self.run.get_best_checkpoint_path(stage)
            saved = f"{path} keeps the last good weights" if path.exists() else "Nothing was saved"
            raise PolarrigError(
                f"The {stage} loss became NaN after {self.progress.samples} samples. {saved}. "
                f"Train a new run with a lower --set {stage}.learning_rate, or --full-precision."
            )
        return value

    def _validate_initial_weights(self, on_status: Callable[[str], None]) -> None:
        """Validate without saving, so that a run that fails early may restart with new settings."""
        summary = self._validate_and_update_best({})
        if self.context.rank == 0:
            on_status(f"{self.task.stage:7} {'starting weights':>37}  {summary}")

    def _validate_and_save(
        self, losses: dict[int, float], on_status: Callable[[str], None]
    ) -> None:
        """Validate and write checkpoints on rank 0, while the other ranks wait."""
        run, progress, stage = self.run, self.progress, self.task.stage
        summary = self._validate_and_update_best(losses)
        if self.context.rank == 0:
            if best_checkpoint := self._unsaved_best_checkpoint:
                run.save_checkpoint(run.get_best_checkpoint_path(stage), best_checkpoint)
                self._unsaved_best_checkpoint = None
            state = self._build_checkpoint() | {"optimizer": self.optimizer.state_dict()}
            run.save_checkpoint(run.get_last_checkpoint_path(stage), state)
            on_status(
                f"{stage:7} {progress.completed_fraction:4.0%} {progress.samples:9,} samples  "
                f"loss {np.mean([*losses.values()]):8.4f}  {summary}"
            )
        self.context.wait_for_all_ranks()

    def _validate_and_update_best(self, losses: dict[int, float]) -> str:
        """Validate on rank 0, copy the weights if their error is the lowest, and format it."""
        error = self._validate_and_log(losses) if self.context.rank == 0 else 0.0
        error = self._all_reduce_unless_diverged(error, loss=error)
        improved = error < self.progress.best_error
        self.progress.best_error = min(error, self.progress.best_error)
        if improved and self.context.rank == 0:
            self._unsaved_best_checkpoint = deepcopy(self._build_checkpoint())
        return f"validation {error:5.1f} {self.task.error_unit}{'  best' if improved else ''}"

    def _build_checkpoint(self) -> dict[str, Any]:
        return {"weights": self.task.network.state_dict(), "progress": asdict(self.progress)}

    @torch.no_grad()
    def _validate_and_log(self, losses: dict[int, float]) -> float:
        """Return the mean validation error, and write it and `losses` to TensorBoard."""
        task, step = self.task, self.progress.samples
        task.network.eval()
        errors: list[torch.Tensor] = []
        with (
            SummaryWriter(str(self.run.directory / "tensorboard")) as writer,
            torch.compiler.set_stance("force_eager"),  # Compiling would take longer than it saves.
        ):
            for batch in self._validation_batches:
                output = task.network(task.prepare_inputs(batch))
                if not errors:
                    rgb_image = task.render_output(output, batch)[..., ::-1]
                    writer.add_image(f"{task.stage}/validation", rgb_image, step, dataformats="HWC")
                errors.append(task.compute_errors(output, batch))
            if not any(map(len, errors)):
                raise PolarrigError(
                    "The validation frames have no normal labels, as in an export without depth "
                    "cameras. Train stage 1 on another dataset, and pass that run as "
                    "--normals-from, with --set body.labels_until=0."
                )
            error = torch.cat(errors).mean().item()
            for sample_count, loss in losses.items():
                writer.add_scalar(f"{task.stage}/loss", loss, sample_count)
            writer.add_scalar(f"{task.stage}/validation_{task.error_unit}", error, step)
            writer.add_scalar(f"{task.stage}/rate", self.optimizer.param_groups[0]["lr"], step)
        return error

    @cached_property
    def _validation_batches(self) -> list[Batch]:
        """A fixed random subset, so that errors are comparable and cover all takes."""
        pixel_budget = _VALIDATION_PIXEL_BUDGET[self.context.device.type]
        max_count = max(pixel_budget // self.run.info.recipe.size**2, _MIN_VALIDATION_FRAME_COUNT)
        frame_count = len(self.validation_set)
        rng = np.random.default_rng(0)
        indices = rng.choice(frame_count, min(frame_count, max_count), replace=False).tolist()
        batch_size = min(self.schedule.batch, _MAX_VALIDATION_BATCH_SIZE)
        return list(self._load_batches(self.validation_set, batch_size, indices, worker_count=0))

    def _load_batches(
        self,
        dataset: SampleDataset,
        batch_size: int,
        sample_indices: Sequence[int],
        worker_count: int,
    ) -> Iterator[Batch]:
        device = self.context.device
        for batch in load_batches(dataset, batch_size, sample_indices, worker_count, device):
            yield {name: values.to(device, non_blocking=True) for name, values in batch.items()}
