"""`polarrig import`."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from polarrig_cli.options import DIRECTORY, GENDER, PATH, keypoint_layout_option, keypoints_option

if TYPE_CHECKING:
    from polarrig.take import Take

_subject_option = click.option(
    "--subject",
    help="The subject's name. Takes of one subject share a body shape.  [default: the take's name]",
)
_gender_option = click.option(
    "--gender",
    type=GENDER,
    help="Select the file in a directory of SMPL models.  [default: neutral]",
)


@click.group()
def command() -> None:
    """Add takes to a study, which is created if it is missing. The footage is not copied."""


@command.command("videos")
@click.argument("study", type=DIRECTORY)
@click.argument("videos", nargs=-1, required=True, type=PATH, metavar="VIDEO...")
@click.option(
    "--calibration",
    required=True,
    type=PATH,
    help="The calibration: a TOML file from polarrig, Anipose, Pose2Sim or Caliscope, or "
    "EasyMocap's intri.yml.",
)
@click.option(
    "--calibration-unit",
    type=click.Choice(["m", "cm", "mm"]),
    default="m",
    show_default=True,
    help="The calibration's unit of length. Anipose uses the unit of its board's description.",
)
@keypoints_option
@keypoint_layout_option
@click.option("--take", help="The take's name.  [default: the footage's directory]")
@_subject_option
@_gender_option
@click.option(
    "--fps",
    type=float,
    help="The frame rate of image directories, or the true rate of slow-motion video.  "
    "[default: from the video, or 30 for images]",
)
@click.option(
    "--some-cameras", is_flag=True, help="Leave out the calibration's cameras that have no footage."
)
def import_videos_command(
    study: Path, videos: tuple[Path, ...], calibration: Path, **options: Any
) -> None:
    """Add one take: a video or image directory for each camera.

    If a take's footage has moved, repeat its import. Its labels and review are kept.
    """
    from polarrig import Study, import_videos
    from polarrig.take import FootageSource

    existing_takes = Study(study).take_names()
    info = import_videos(study, videos, calibration, **options)
    take = _print_import_summary(study, info.name, existing_takes)
    assert isinstance(info.source, FootageSource)
    for camera, path in info.source.paths.items():
        image_count = len(take.views[camera].images.times_ns)
        keypoints = f", {info.keypoint_layout} keypoints" if info.keypoints else ""
        click.echo(f"  {camera}: {path} ({image_count} images{keypoints})")


@command.command("rgbd")
@click.argument("study", type=DIRECTORY)
@click.argument("recordings", nargs=-1, required=True, type=PATH, metavar="RECORDING...")
@click.option(
    "--calibration",
    type=PATH,
    help="A calibration of at least the color cameras.  [default: the factory's for one device; "
    "the study's for several]",
)
@click.option("--take", help="The take's name.  [default: the file, or the files' directory]")
@_subject_option
@_gender_option
@click.option("--board", is_flag=True, help="Import a take of the board, for `polarrig calibrate`.")
def import_rgbd_command(study: Path, recordings: tuple[Path, ...], **options: Any) -> None:
    """Add one take: an Azure Kinect or Orbbec .mkv, or a RealSense .bag or .db3, for each device.

    If a take's recordings have moved, repeat its import. Its labels and review are kept.
    """
    from polarrig import Study, import_rgbd
    from polarrig.take import RgbdSource

    existing_takes = Study(study).take_names()
    info = import_rgbd(study, recordings, **options)
    take = _print_import_summary(study, info.name, existing_takes)
    assert isinstance(info.source, RgbdSource)
    for camera, recording in info.source.recordings.items():
        counts = (
            f"{name}: {len(take.views[name].images.times_ns)} images"
            for name in (camera, recording.depth_camera)
        )
        click.echo(f"  {recording.path} ({', '.join(counts)})")
    if info.purpose == "board":
        click.echo(f"Next: polarrig calibrate {study}")


def _print_import_summary(study: Path, name: str, existing_takes: list[str]) -> "Take":
    """Print the length of the imported take `name`, and return the take."""
    from polarrig import Study

    take = Study.open(study).take(name)
    action = "Relinked" if name in existing_takes else "Imported"
    click.echo(f"{action} {name}: {len(take)} frames at {take.fps:.4g} fps.")
    return take


@command.command("phspd")
@click.argument("study", type=DIRECTORY)
@click.argument("dataset", type=DIRECTORY, metavar="DIR")
@click.option(
    "--take", "takes", multiple=True, help="Import only this take. Repeat the option for several."
)
@click.option(
    "--fps", default=15.0, show_default=True, help="The frame rate of takes without timestamps."
)
@click.option(
    "--polarizer-angles",
    type=(float, int),
    metavar="ZERO SIGN",
    help="The first channel's angle in degrees, and 1 if the channels run counter-clockwise or "
    "else -1.  [default: from the dataset]",
)
def import_phspd_command(study: Path, dataset: Path, **options: Any) -> None:
    """Add the takes of a dataset in PHSPD's layout, to annotate them again.

    Takes that the study already has are read from DIR from now on.
    """
    from polarrig import import_phspd

    new_takes = import_phspd(study, dataset, **options)
    subjects = {info.subject for info in new_takes}
    click.echo(f"Imported {len(new_takes)} new takes of {len(subjects)} subjects.")
