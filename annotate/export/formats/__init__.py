"""The table of export formats.

To add a format, write one module in this package with a subclass of `Exporter` (usually of
`PerTakeExporter`), and add a row to `EXPORT_FORMATS`.

The command line reads this table for `--help`, so this module imports only the standard library.
"""

from dataclasses import dataclass
from pkgutil import resolve_name
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from annotate.export.exporter import Exporter


@dataclass(frozen=True)
class ExportFormat:
    """One row of `EXPORT_FORMATS`."""

    description: str
    """One line for `--help`."""
    exporter_class: str
    """The `Exporter` subclass as `module:class`, where the module is in this package."""
    has_images: bool = False
    """Whether the files can show faces. Such an exporter must implement `blur_faces`."""
    is_per_person: bool = True
    """False if one file shows all the people of a take, and so has the take's own name."""

    def create_exporter(self) -> Exporter:
        """Import the format's module and instantiate its exporter."""
        return resolve_name(f"{__name__}.{self.exporter_class}")()


EXPORT_FORMATS = {
    "phspd": ExportFormat("A dataset of images and labels", "phspd:PhspdExporter", has_images=True),
    "phspd2022": ExportFormat(
        "The PHSPD authors' training layout", "phspd2022:Phspd2022Exporter", has_images=True
    ),
    "smpl": ExportFormat("The body model's parameters", "smpl:SmplExporter"),
    "amass": ExportFormat("Parameters that AMASS's loaders read", "amass:AmassExporter"),
    "gltf": ExportFormat("A skinned and animated body for Blender", "gltf:GltfExporter"),
    "bvh": ExportFormat("A skeleton with its joint angles", "bvh:BvhExporter"),
    "trc": ExportFormat("Trajectories of joints and skin markers", "trc:TrcExporter"),
    "c3d": ExportFormat("The same trajectories as a C3D file", "c3d:C3dExporter"),
    "opensim": ExportFormat("A set-up for inverse kinematics", "opensim:OpenSimExporter"),
    "openpose": ExportFormat("The subject's 2D keypoints as BODY_25", "openpose:OpenPoseExporter"),
    "overlay": ExportFormat(
        "A video of the fitted body over all views",
        "overlay:OverlayExporter",
        has_images=True,
        is_per_person=False,
    ),
}
