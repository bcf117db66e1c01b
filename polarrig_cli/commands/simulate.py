"""`polarrig simulate`."""

from pathlib import Path
from typing import Any

import click

from polarrig_cli.options import PATH

_SHARED_OPTIONS = ("subjects", "frames", "seed", "motions", "body_model")
_SFP_SET_OPTIONS = ("size", "realistic", "test_motions")


@click.command(context_settings={"show_default": True})
@click.argument("output_directory", metavar="DIRECTORY", type=PATH)
@click.option("--subjects", default=1, help="The number of subjects.")
@click.option("--takes", default=1, help="The number of takes of each subject.")
@click.option("--frames", default=90, help="The number of frames in each take.")
@click.option("--seed", default=0, help="The random seed. The same seed gives the same images.")
@click.option(
    "--motion",
    "motions",
    multiple=True,
    type=PATH,
    help="A BVH or AMASS file to perform. Repeat the option, and the takes use the files in turn.  "
    "[default: built-in actions]",
)
@click.option(
    "--body-model", type=PATH, help="Create the subjects from this SMPL file or directory."
)
@click.option(
    "--conditions",
    default="studio",
    type=click.Choice(["studio", "field"]),
    help="The field conditions add loose clothing, depth biases, blur, props and lying subjects.",
)
@click.option(
    "--kinects", default=3, type=click.IntRange(1, 12), help="The number of RGB-D cameras."
)
@click.option("--color-only", is_flag=True, help="Record only the Kinects' colour cameras.")
@click.option(
    "--polarization/--no-polarization", default=True, help="Record the polarization camera."
)
@click.option("--skeletons/--no-skeletons", default=True, help="Record the Kinects' skeletons.")
@click.option(
    "--scale",
    default=1.0,
    type=click.FloatRange(0.1, 2),
    help="Multiply each image's width and height by this.",
)
@click.option("--fps", default=30.0, type=click.FloatRange(1, 120), help="The frame rate.")
@click.option("--dropout", is_flag=True, help="Stop the last Kinect halfway through each take.")
@click.option("--chair", is_flag=True, help="Put a chair under or beside the subject.")
@click.option("--bystander", is_flag=True, help="Put a second person in the room.")
@click.option(
    "--interaction",
    default="none",
    type=click.Choice(["none", "handshake", "hug", "passing"]),
    help="What the subject does with a partner.",
)
@click.option(
    "--specular",
    default=0.0,
    type=click.FloatRange(0, 1),
    help="The peak of highlights in the polarization image, as a fraction of full scale.",
)
@click.option(
    "--exposure",
    default=1.0,
    type=click.FloatRange(0.01, 100),
    help="Multiply the polarization exposure by this. Above about 1.2, bright clothes saturate.",
)
@click.option("--shot-noise", is_flag=True, help="Add shot noise to the polarization image.")
@click.option("--videos", is_flag=True, help="Write MP4 files of a board and of each take instead.")
@click.option("--sfp-set", is_flag=True, help="Write a training set for `sfp train` instead.")
@click.option(
    "--size", default=256, help="With --sfp-set, the side of the square images in pixels."
)
@click.option(
    "--realistic",
    is_flag=True,
    help="With --sfp-set, vary the lenses, materials, rooms and sensor errors.",
)
@click.option(
    "--test-motion",
    "test_motions",
    multiple=True,
    type=PATH,
    help="With --sfp-set, a motion file that only the test split uses.",
)
def command(output_directory: Path, videos: bool, sfp_set: bool, **options: Any) -> None:
    """Render takes with known ground truth into the study DIRECTORY, which may be new.

    With --videos, DIRECTORY gets sample footage for `calibrate videos` and `import videos`.

    With --sfp-set, DIRECTORY is a new dataset of 200 subjects with 50 unrelated frames each, unless
    --subjects and --frames say otherwise. --motion then adds to the built-in actions.
    """
    if videos and sfp_set:
        raise click.UsageError("Pass either --videos or --sfp-set, not both.")
    context = click.get_current_context()
    given_options = [
        p for p in context.command.params if p.name in options and _is_given(context, p)
    ]
    for option in given_options:
        if option.name not in _SHARED_OPTIONS and sfp_set != (option.name in _SFP_SET_OPTIONS):
            relation = "does not apply to" if sfp_set else "needs"
            raise click.UsageError(f"{option.opts[0]} {relation} --sfp-set.")
    if sfp_set:
        _simulate_set(
            output_directory,
            {str(option.name): options[str(option.name)] for option in given_options},
        )
    else:
        _simulate_takes(
            output_directory,
            videos,
            {key: options[key] for key in options if key not in _SFP_SET_OPTIONS},
        )


def _is_given(context: click.Context, option: click.Parameter) -> bool:
    return context.get_parameter_source(str(option.name)) != click.core.ParameterSource.DEFAULT


def _simulate_set(dataset: Path, options: dict[str, Any]) -> None:
    from polarrig import simulate_sfp_set

    takes = simulate_sfp_set(dataset, **options).takes.values()
    click.echo(f"Simulated {sum(take.frames for take in takes):,} frames of {len(takes)} subjects.")


def _simulate_takes(directory: Path, videos: bool, options: dict[str, Any]) -> None:
    from polarrig import Conditions, simulate, simulate_videos

    condition_values = {key: options.pop(key) for key in Conditions.model_fields if key in options}
    conditions = Conditions.from_preset(options.pop("conditions"), **condition_values)
    if videos:
        for video_directory in simulate_videos(directory, conditions=conditions, **options):
            click.echo(f"Wrote a video for each camera to {video_directory}.")
    else:
        for name in simulate(directory, conditions=conditions, **options):
            click.echo(f"Simulated {name}: {options['frames']} frames.")
