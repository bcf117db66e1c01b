"""The HTML of the review page's two panels. The templates escape all user-supplied names."""

from collections.abc import Sequence

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined

from annotate.quality.scoring import findings
from annotate.report.advice import get_advice
from annotate.review.scene import VIEW_COLORS
from annotate.review.session import ReviewSession
from annotate.visualization.closeups import Closeup, encode_data_url
from polarrig.skeleton import SmplJoint
from polarrig.utils.arrays import FloatArray

_TEMPLATES = Environment(
    loader=PackageLoader("annotate.review", "data"), autoescape=True, undefined=StrictUndefined
)
_TIMELINE_RADIUS_FRAMES = 25


def render_status_panel(
    review: ReviewSession, joint: SmplJoint | None, message: str, playback_frame: int | None
) -> str:
    """Render the timeline, the current frame's findings and the state of the queue.

    Args:
        review: The session.
        joint: The joint that is selected for editing, if any.
        message: The result of the last action, or an empty string.
        playback_frame: The frame that playback shows, or None if it is stopped.
    """
    take, frame, takes = review.take, review.position.frame, review.takes.values()
    timeline = range(frame - _TIMELINE_RADIUS_FRAMES, frame + _TIMELINE_RADIUS_FRAMES + 1)
    return _TEMPLATES.get_template("status.html").render(
        review=review,
        take=take,
        frame=frame,
        flagged=take.flagged,
        timeline=[index if 0 <= index < len(take) else None for index in timeline],
        discard_reason=review.fits["discards"][frame],
        findings=findings(review.fits["evidence"][frame]),
        advice=get_advice(review.fits["evidence"][frame]),
        edits=[edit for edit in take.decisions.edits if edit.start <= frame < edit.stop],
        unreviewed_count=sum(np.count_nonzero(t.verdicts[t.flagged] == "") for t in takes),
        error_rate=review.estimate_error_rate(),
        joint_name=None if joint is None else joint.name.lower().replace("_", " "),
        message=message,
        playback_frame=playback_frame,
    )


def render_cameras_panel(
    review: ReviewSession,
    frame: int,
    closeups: Sequence[Closeup],
    show_overlay: bool,
    drag: tuple[SmplJoint, FloatArray] | None,
) -> str:
    """Render a tile for each closeup of one frame of the current take.

    Args:
        review: The session.
        frame: The frame's index.
        closeups: The frame's closeups.
        show_overlay: Whether to show the images with the label drawn over them.
        drag: The joint that is being dragged and its world displacement (3,), if any.
    """
    handle = review.take.handle
    color_names = [camera.name for camera in handle.loaded.get_cameras("color")]
    muted = review.get_muted_views(frame)
    tiles = []
    for closeup in closeups:
        camera, marker_px = closeup.camera, None
        image = closeup.overlay_image if show_overlay else closeup.plain_image
        view_index = color_names.index(camera.name) if camera.name in color_names else None
        if drag and closeup.posed_body:
            joint, displacement = drag
            marker_px = camera.project(closeup.posed_body.joints[joint] + displacement)
        tiles.append(
            {
                "camera": camera,
                "url": None if image is None else encode_data_url(image),
                "marker_px": marker_px,
                "view_index": view_index,
                "muted": view_index is not None and muted[view_index],
            }
        )
    return _TEMPLATES.get_template("cameras.html").render(
        tiles=tiles, colors=VIEW_COLORS, errors_m=review.fits["view_misses_m"][frame].tolist()
    )
