"""Draw a polarization image, or one frame of a dataset, into an image file."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from polarrig.errors import PolarrigError
from polarrig.io.images import encode_image
from polarrig.io.polarization_files import group_input_files
from polarrig.polarization import calibrated, find_saturated_pixels
from polarrig.utils.files import write_atomically
from polarrig.visualization.panels import Panel, build_polarization_panels, compose_figure

_OUTPUT_SUFFIXES = (".png", ".jpg", ".jpeg")


def show(
    source: Path | str | Sequence[Path | str],
    out: Path | str,
    *,
    take: str | None = None,
    frame: int | None = None,
    body_model: Path | None = None,
    four: bool = False,
    bits: int | None = None,
) -> str:
    """Draw the intensity, DoLP and AoLP, and for a dataset also the normals, mask and body.

    Args:
        source: A dataset's directory, or the file or files of one polarization image.
        out: The PNG or JPEG file to write.
        take: The dataset's take. The default is the first that has labels.
        frame: The take's frame, from 0. The default is the middle one of the labelled frames.
        body_model: The dataset's body model, unless it is the bundled one. Without the model,
            only the body's joints are drawn.
        four: Take four files as 0, 45, 90 and 135 degrees, whatever their names.
        bits: The sensor's bit depth, such as 12 for 12-bit samples in a 16-bit file.

    Returns:
        A description of what was drawn.

    Raises:
        PolarrigError: `source` is unreadable, an option does not apply to it, or `out` has
            another format or is one of the source's files.
    """
    paths = [Path(source)] if isinstance(source, Path | str) else list(map(Path, source))
    output_path = Path(out)
    if output_path.suffix.lower() not in _OUTPUT_SUFFIXES:
        raise PolarrigError(f"--out is {out}; expected a name that ends in .png or .jpg.")
    if len(paths) == 1 and paths[0].is_dir():
        if four or bits:
            raise PolarrigError(f"--four and --bits are for image files, not for {paths[0]}.")
        # This module loads numba, which is slow to import and which image files do not need.
        from annotate.visualization.dataset_panels import build_dataset_panels

        panels, description = build_dataset_panels(paths[0], take, frame, body_model)
    elif (take, frame, body_model) != (None, None, None):
        raise PolarrigError(
            f"--take, --frame and --body-model are for a dataset, but {paths[0]} is no directory."
        )
    else:
        panels, description = _build_image_panels(paths, four, bits, output_path)
    with write_atomically(output_path) as temporary_path:
        temporary_path.write_bytes(encode_image(output_path.suffix, compose_figure(panels)))
    return description


def _build_image_panels(
    paths: Sequence[Path], four: bool, bits: int | None, output_path: Path
) -> tuple[list[Panel], str]:
    images = group_input_files(paths, four=four)
    if len(images) != 1:
        raise PolarrigError(
            f"The files are {len(images)} polarization images; expected one. Pass them one at a "
            "time, or pass --four if they are the four angles of one image."
        )
    (image,) = images
    pixels = image.read_pixels(bits=bits)
    if output_path.exists() and any(map(output_path.samefile, image.files)):
        raise PolarrigError(f"--out would replace the input {output_path}. Pass another name.")
    description = image.description
    if saturated_fraction := round(float(np.mean(find_saturated_pixels(pixels))), 3):
        description += f", with {saturated_fraction:.1%} saturated and drawn as unpolarized"
    return build_polarization_panels(calibrated(pixels)), description
