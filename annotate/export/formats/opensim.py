"""The `opensim` format: markers, a generic model, and the set-up to scale it and solve angles."""

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined

from annotate.export import opensim_model
from annotate.export.exporter import PerTakeExporter
from annotate.export.file_operations import replace_directory
from annotate.export.formats.trc import format_trc
from annotate.export.markers import compute_markers, compute_trajectories
from annotate.export.motion import UprightMotion
from annotate.export.take import ExportTake
from fitting.model.body import JOINT_COUNT, ShapedBody
from fitting.model.motion import Motion
from polarrig.skeleton import SmplJoint

_TEMPLATES = Environment(
    loader=PackageLoader("annotate.export", "data"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATE_NAMES = ("generic.osim", "markers.xml", "scale_setup.xml", "ik_setup.xml")
_STATIC_TIMES_S = np.array([0.0, 1.0])
_STATIC_ARM_ANGLE_RAD = np.radians(60)


class OpenSimExporter(PerTakeExporter):
    """Writes `<take>_opensim/`. Its files refer to each other by relative paths."""

    suffix = "_opensim"
    uses_local_workers = False

    def write_take(self, take: ExportTake) -> None:
        upright = UprightMotion.from_take(take)
        # OpenSim would give a row without markers the previous row's angles, so there is none.
        times_s = upright.motion.times_s
        markers = compute_trajectories(upright, times_s)
        static_markers = compute_markers(upright.body, _make_static_motion(upright.body))
        texts = {
            "motion.trc": format_trc("motion.trc", times_s, markers, upright.fps),
            "static.trc": format_trc("static.trc", _STATIC_TIMES_S, static_markers, 1),
        }
        for name in _TEMPLATE_NAMES:
            template = _TEMPLATES.get_template(name)
            texts[name] = template.render(model=opensim_model, end_time_s=upright.frame_times_s[-1])
        with replace_directory(self.get_output_path(take.state), take.state.directory) as directory:
            for name, text in texts.items():
                (directory / name).write_bytes(text.encode())


def _make_static_motion(body: ShapedBody) -> Motion:
    """Return a static trial: the body stands on the ground with lowered arms, and faces +X."""
    poses = np.zeros((len(_STATIC_TIMES_S), JOINT_COUNT, 3))
    poses[:, SmplJoint.PELVIS, 1] = np.pi / 2
    poses[:, SmplJoint.LEFT_SHOULDER, 2] = -_STATIC_ARM_ANGLE_RAD
    poses[:, SmplJoint.RIGHT_SHOULDER, 2] = _STATIC_ARM_ANGLE_RAD
    translations = np.tile([0, -body.vertices[:, 1].min(), 0], (len(poses), 1))
    return Motion(_STATIC_TIMES_S, poses, translations)
