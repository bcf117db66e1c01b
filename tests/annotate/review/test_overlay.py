"""Drawing of the body over a take's images."""

from types import SimpleNamespace
from unittest.mock import MagicMock

import numpy as np

from annotate.visualization import overlay_video
from annotate.visualization.overlay import convert_to_display_image
from annotate.visualization.overlay_video import OverlayVideo
from fitting.model_files import load_body_model
from polarrig.geometry.raycast import cast_rays
from simulation.sensors.rig import build_phspd_rig

RIG = build_phspd_rig(scale=0.1)


def test_the_overlay_poses_the_body_at_the_cameras_exposure_time(monkeypatch):
    camera, body = RIG["color1"], load_body_model().with_shape(np.zeros(10))
    labels = SimpleNamespace(
        gender="neutral",
        betas=np.zeros(10),
        poses=np.zeros((3, 24, 3)),
        translations=np.c_[[-1, 0, 1], [0, 0, 0], [1, 1, 1]],
        discards=[""] * 3,
    )
    take = MagicMock(
        get_cameras=lambda kind: [camera] if kind == "color" else [],
        image=MagicMock(return_value=None),
        get_times_s=lambda frames, name=None: frames / 10 + 0.04 * (name == camera.name),
    )
    take.__len__.return_value = 3
    handle = MagicMock(loaded=take, **{"study.settings.body_model": None})
    monkeypatch.setattr(overlay_video, "_draw_caption", MagicMock())
    (view,) = OverlayVideo(handle, {None: labels}, camera.size[1]).render_views(1)
    hits = cast_rays(camera, body.vertices + np.array([0.4, 0, 1]), body.model.faces, closed=True)
    drawn_mask = view.any(axis=2)
    np.testing.assert_array_equal(drawn_mask, hits.pad_to_image(hits.mask))


def test_a_16_bit_mosaic_is_displayed_as_the_mean_of_its_channels():
    mosaic = np.tile(257 * np.array([[40, 80], [120, 160]], np.uint16), (255, 305))
    image = convert_to_display_image(mosaic, RIG["polar"])
    assert image.shape == (102, 122, 3)
    assert (image == 100).all()
