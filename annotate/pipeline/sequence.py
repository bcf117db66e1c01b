"""The annotation stages in execution order. To add a stage, add a module and a row here."""

from annotate.pipeline.stage import Stage
from annotate.pipeline.stages.alignment import ALIGNMENT
from annotate.pipeline.stages.body_shape import BODY_SHAPE
from annotate.pipeline.stages.camera_check import CAMERA_CHECK
from annotate.pipeline.stages.frame_fit import FRAME_FIT
from annotate.pipeline.stages.people_scan import PEOPLE_SCAN
from annotate.pipeline.stages.subject_detection import SUBJECT_DETECTION

STAGES: tuple[Stage, ...] = (
    ALIGNMENT,
    PEOPLE_SCAN,
    SUBJECT_DETECTION,
    CAMERA_CHECK,
    BODY_SHAPE,
    FRAME_FIT,
)
"""Each stage follows its inputs."""
