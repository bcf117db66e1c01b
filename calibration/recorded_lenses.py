"""The factory lenses that the drivers store in a recording, as the solver's starting point."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from polarrig.geometry.camera import Camera
from polarrig.take import Take


def apply_recorded_lenses(take: Take, cameras: Sequence[Camera]) -> dict[str, Camera]:
    """Return by name those of `cameras` whose sensor reported a lens in `take`, with that lens."""
    lenses = {}
    for camera in cameras:
        details = getattr(take.views[camera.name].images, "sensor_details", {})
        if "matrix" in details and tuple(details["size"]) == camera.size:
            distortion = np.array(details["distortion"], float)
            if not distortion[5:].any():  # The solver refines five coefficients, but never eight.
                distortion = distortion[:5]
            matrix = np.array(details["matrix"], float)
            lenses[camera.name] = replace(camera, matrix=matrix, distortion=distortion)
    return lenses
