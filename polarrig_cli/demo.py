"""A run of the whole product on the simulated rig, through the public functions."""

import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from shutil import rmtree

from annotate.export.run import export
from annotate.labels import load_labels
from annotate.run import annotate
from annotate.verify.run import verify
from annotate.visualization.overlay_video import write_overlay_video
from calibration.validation.summary import format_calibration_report
from calibration.workflows import calibrate_study
from polarrig.errors import PolarrigError
from polarrig.phspd.dataset import Dataset
from polarrig.study import Study
from polarrig.utils.files import write_text
from polarrig_cli.report import report
from polarrig_cli.rig import StatusCallback, record

_MARKER_FILE = ".polarrig-demo"
_BOARD_TAKE, _BOARD_DURATION_S = "board", 2.5
_SUBJECT_TAKE, _SUBJECT_DURATION_S = "boxing", 3.0


def demo(folder: Path | str, on_status: StatusCallback = print) -> None:
    """Calibrate, record, annotate, export, verify and predict on the simulated rig.

    Args:
        folder: The output directory. It must be new, empty or from an earlier demo.
        on_status: Receives each step's title, result and duration.

    Raises:
        PolarrigError: `folder` has other contents, or a step failed.
    """

    @contextmanager
    def time_step(title: str) -> Iterator[None]:
        on_status(f"\n== {title}")
        start_s = time.monotonic()
        yield
        on_status(f"({time.monotonic() - start_s:.0f} s)")

    _prepare_output_directory(directory := Path(folder))
    study_directory, dataset_directory = directory / "study", directory / "dataset"
    overlay_path = directory / "overlay.mp4"
    with time_step("Recording a board with four simulated nodes"):
        log = record(
            study_directory, _BOARD_TAKE, _BOARD_DURATION_S, purpose="board", simulate=True
        )
        on_status(log.report())
    with time_step("Calibrating"):
        on_status(format_calibration_report(calibrate_study(study_directory).verdict))
    with time_step("Recording a subject"):
        log = record(study_directory, _SUBJECT_TAKE, _SUBJECT_DURATION_S, simulate=True)
        on_status(log.report())
    with time_step("Annotating"):
        _raise_first_error(annotate(study_directory).failed.values())
        study = Study.open(study_directory)
        labelled = load_labels(study, log.name).labelled
        on_status(f"{labelled.sum()} of {len(labelled)} frames labelled.")
        write_overlay_video(study, log.name, overlay_path)
        report_path = report(study).path
    with time_step("Exporting in PHSPD's layout, and verifying"):
        _raise_first_error(export(study, dataset_directory).failed.values())
        verification = verify(dataset_directory)
        _raise_first_error(verification.problems)
        on_status(f"{verification.frame_count} frames are intact and agree with their images.")
    with time_step("Estimating shape from one polarization image, with the bundled networks"):
        predictions_directory = directory / "sfp" / "predictions"
        visualization_path = _predict_last_frame(
            dataset_directory, predictions_directory, on_status
        )
    on_status(f"\nOverlay video:  {overlay_path}")
    on_status(f"Prediction:     {visualization_path}")
    on_status(f"Report:         {report_path.as_uri()}")
    on_status(f"To review:      polarrig review {study_directory}")


def _predict_last_frame(
    dataset_directory: Path, output_directory: Path, on_status: StatusCallback
) -> Path:
    """Apply the bundled run to the last labelled frame, and return the visualization's path."""
    from sfp_models.prediction import predict
    from sfp_models.pretrained import PRETRAINED_DIRECTORY

    (take,) = Dataset.open(dataset_directory)
    image_path = take.files.get_polar_lossless_path(int(take.bodies.frames[-1]))
    (prediction,) = predict(
        PRETRAINED_DIRECTORY, [image_path], output_directory, take.camera, floor=take.rig.floor
    )
    on_status(prediction.warning or f"A body with a confidence of {prediction.confidence:.2f}.")
    return prediction.picture


def _prepare_output_directory(directory: Path) -> None:
    """Delete an earlier demo's output, unless the user has added takes to it."""
    if directory.exists() and any(directory.iterdir()):
        take_names = {path.name for path in directory.glob("study/takes/*")}
        if not (directory / _MARKER_FILE).exists() or take_names - {_BOARD_TAKE, _SUBJECT_TAKE}:
            raise PolarrigError(
                f"{directory} has files that are not the demo's. Specify a new directory."
            )
        for name in ("study", "dataset", "sfp"):
            rmtree(directory / name, ignore_errors=True)
    write_text(directory / _MARKER_FILE, "`polarrig demo` replaces study, dataset and sfp here.\n")


def _raise_first_error(messages: Collection[str]) -> None:
    if messages:
        raise PolarrigError(next(iter(messages)))
