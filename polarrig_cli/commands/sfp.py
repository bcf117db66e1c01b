"""`polarrig sfp`."""

import json
from pathlib import Path
from typing import Any

import click

from polarrig_cli.options import GENDER, PATH, bits_option, four_option

_body_model_option = click.option(
    "--body-model", type=PATH, help="The SMPL file or directory that the dataset was labelled with."
)


@click.group("sfp")
def command() -> None:
    """Train, evaluate and run shape-from-polarization networks."""


@command.command("train")
@click.argument("dataset", type=PATH)
@click.option(
    "--out",
    "run_directory",
    type=PATH,
    required=True,
    help="The directory for the weights and the logs.",
)
@click.option(
    "--recipe",
    "recipe_name",
    default="default",
    show_default=True,
    help="The networks and schedule: default, eccv2020, tmm2022 or hmr.",
)
@click.option(
    "--minutes",
    "total_minutes",
    type=click.FloatRange(0, 1e6, min_open=True),
    help="Scale the schedule to this training time, half for each stage.",
)
@click.option(
    "--size",
    type=int,
    help="The side of the networks' input crop in pixels, a multiple of 64. Use 128 on a CPU.",
)
@click.option(
    "--set", "assignments", multiple=True, metavar="KEY=VALUE", help="Override a recipe setting."
)
@click.option("--stage", type=click.Choice(["normals", "body"]), help="Train only this stage.")
@click.option(
    "--start-from", type=PATH, help="Fine-tune the weights of this run, or of `pretrained`."
)
@click.option("--normals-from", type=PATH, help="Take stage 1 from this run, and train stage 2.")
@click.option("--every", type=click.IntRange(1), default=1, help="Use only every Nth frame.")
@click.option(
    "--seed",
    type=click.IntRange(0, 2**31),
    default=0,
    help="The random seed of the initial weights and the samples.",
)
@click.option(
    "--cache",
    type=PATH,
    help="Keep the prepared frames in this directory, for other runs to share.",
)
@click.option(
    "--workers", type=click.IntRange(0, 256), help="The number of processes that load samples."
)
@click.option(
    "--mixed-precision/--full-precision",
    default=None,
    help="Compute in bfloat16, or in float32.  [default: mixed if the hardware has bfloat16]",
)
@_body_model_option
def train_networks(
    dataset: Path,
    run_directory: Path,
    recipe_name: str,
    size: int | None,
    assignments: tuple[str, ...],
    **options: Any,
) -> None:
    """Train the normal and body networks on DATASET. Repeat the command to resume."""
    from sfp_models.recipes import build_recipe

    recipe = build_recipe(recipe_name, assignments, size)  # Validated before torch's slow import.
    from sfp_models.training import Options, train

    train(dataset, run_directory, recipe, Options.from_total_minutes(**options))


@command.command("evaluate")
@click.argument("run", type=PATH)
@click.argument("dataset", type=PATH)
@click.option("--against", type=PATH, multiple=True, help="Add another run to the tables.")
@click.option(
    "--split",
    type=click.Choice(["test", "validation", "train"]),
    default="test",
    show_default=True,
    help="The split to score.",
)
@click.option(
    "--frames", type=click.IntRange(1), help="Score only this many frames, evenly spaced."
)
@click.option("--json", "as_json", is_flag=True, help="Print the metrics as JSON.")
@_body_model_option
def evaluate_runs(
    run: Path, dataset: Path, against: tuple[Path, ...], as_json: bool, **options: Any
) -> None:
    """Print RUN's errors of normals, joints and surface on DATASET."""
    from rich.console import Console

    from sfp_models.evaluation import evaluate, tables

    results = []
    for run_directory in (run, *against):
        if not as_json:
            click.echo(f"Evaluating {run_directory}.", err=True)
        results.append(evaluate(run_directory, dataset, **options))
    if as_json:
        click.echo(json.dumps([scores.to_dict() for scores in results], indent=1))
        return
    click.echo(f"{results[0].frames:,} frames of the {options['split']} split.")
    if not all(scores.independent for scores in results):
        click.echo("These figures are not independent: the subjects were also trained on.")
    Console().print(*tables.build_tables(results), tables.LEGEND)


@command.command("predict")
@click.argument("run", type=PATH)
@click.argument("images", metavar="IMAGE...", type=PATH, nargs=-1, required=True)
@click.option(
    "--out",
    type=PATH,
    required=True,
    help="The output directory. It gets a subdirectory for each image.",
)
@four_option
@bits_option
@click.option(
    "--calibration", type=PATH, help="A calibration file that has the polarization camera."
)
@click.option(
    "--intrinsics",
    type=float,
    nargs=4,
    metavar="FX FY CX CY",
    help="The focal lengths and principal point, in pixels of one channel.",
)
@click.option(
    "--gender",
    type=GENDER,
    help="Select among gendered body models.",
)
@click.option("--height", "height_m", type=float, help="The largest person's height in metres.")
@click.option(
    "--floor",
    type=float,
    nargs=4,
    metavar="A B C D",
    help="The floor's upward unit normal in the camera's axes, then the camera's height in "
    "metres.  [default: from --calibration]",
)
@click.option(
    "--refine/--no-refine",
    default=None,
    help="Fit each body to the 2D detector's keypoints.  [default: on, except in paper recipes]",
)
@_body_model_option
def predict_bodies(
    run: Path, images: tuple[Path, ...], out: Path, calibration: Path | None, **options: Any
) -> None:
    """Estimate normals, a body and a clothed mesh from each polarization image.

    An image is a raw mosaic, a PHSPD pair named by its polar0-45 file, or four files whose names
    differ only in the angle, as in shot_0.png shot_45.png shot_90.png shot_135.png. One of the
    four names them all. RUN is a directory from `train`, or `pretrained`.
    """
    from sfp_models.prediction import predict, read_floor_plane, read_polarization_camera

    camera = read_polarization_camera(calibration) if calibration else None
    if calibration and not options["floor"]:
        options["floor"] = read_floor_plane(calibration)
    for result in predict(run, images, out, camera, **options):
        click.echo(f"{result.folder}: from {result.input_description}")
        for number, confidence in enumerate(result.confidences, start=1):
            click.echo(f"  Person {number}: confidence {confidence:.2f}")
        if result.warning:
            click.echo(f"  {result.warning}", err=True)
