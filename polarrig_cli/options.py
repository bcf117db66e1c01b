"""Parameter types and options that several commands share."""

from pathlib import Path

import click

PATH = click.Path(path_type=Path)
DIRECTORY = click.Path(path_type=Path, file_okay=False)
GENDER = click.Choice(["female", "male", "neutral"])

workers_option = click.option(
    "--workers",
    type=click.IntRange(1, 1024),
    help="The number of local worker processes.  [default: one for each core]",
)
scheduler_option = click.option(
    "--scheduler",
    metavar="ADDRESS",
    help="Run on the Dask cluster that has this scheduler address.",
)
four_option = click.option(
    "--four", is_flag=True, help="Read each group of four files as 0, 45, 90 and 135 degrees."
)
bits_option = click.option(
    "--bits", type=click.IntRange(8, 16), help="The true bit depth, such as 12 in a 16-bit file."
)
keypoints_option = click.option(
    "--keypoints",
    type=DIRECTORY,
    help="Use OpenPose JSON instead of the detector: a directory with a subdirectory per camera.",
)
keypoint_layout_option = click.option(
    "--keypoint-layout",
    type=click.Choice(
        ["BODY_25", "BODY_25B", "COCO_18", "COCO_17", "COCO_133", "HALPE_26"], case_sensitive=False
    ),
    help="The joint order of --keypoints, if it cannot be inferred.",
)
