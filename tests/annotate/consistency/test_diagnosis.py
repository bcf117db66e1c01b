"""Each cause of disagreement is identified from synthetic keypoints of a moving person."""

from dataclasses import replace

import numpy as np
import pytest

from annotate.consistency.diagnosis import diagnose_tracks, is_suspicious
from annotate.consistency.pose_steps import describe_pose_step
from annotate.consistency.proportions import describe_implausible_bone
from annotate.consistency.time_offsets import estimate_time_offsets
from annotate.consistency.tracks import KeypointTrack, synchronize_tracks
from tests.annotate.synthetic_keypoints import CAMERAS, make_joints

JOINTS = make_joints()


def simulate_tracks(start_times_s=(0, 0, 0), duration_s=3, fps=30):
    """Return the tracks of cameras that start at `start_times_s`, with bias and noise."""
    rng = np.random.default_rng(0)
    frequencies, phases = rng.uniform(0.5, 4, (2, 26, 3))
    times_s, tracks = np.arange(duration_s * fps) / fps, []
    for camera, start_s in zip(CAMERAS, start_times_s, strict=False):
        waves = np.sin((times_s + start_s)[:, None, None] * frequencies + phases)
        pixels = camera.project(JOINTS + 0.06 * waves[:, 1:] + 0.25 * waves[:, :1])
        pixels += rng.normal(0, 2, pixels.shape) + rng.normal(0, 3, pixels.shape[1:])
        keypoints = np.dstack([pixels, np.ones(pixels.shape[:2])])
        tracks.append(KeypointTrack.from_keypoints(camera, times_s, keypoints))
    return tracks


def modify_pixels(modify, views=(1,)):
    return [
        replace(track, pixels=modify(track.pixels)) if view in views else track
        for view, track in enumerate(simulate_tracks())
    ]


def swap_files(view_count):
    first, second, *others = simulate_tracks()[:view_count]
    return [replace(first, pixels=second.pixels), replace(second, pixels=first.pixels), *others]


@pytest.mark.parametrize("view_count", [2, 3])
def test_valid_tracks_have_no_diagnosis(view_count):
    tracks = simulate_tracks()[:view_count]
    assert not is_suspicious(tracks)
    assert diagnose_tracks(tracks) is None
    assert describe_pose_step(tracks) is None
    assert describe_implausible_bone(synchronize_tracks(tracks)) is None


@pytest.mark.parametrize(
    ("tracks", "expected"),
    [
        (modify_pixels(lambda pixels: pixels * 0.5, range(3)), "all cameras are at 0.5"),
        (modify_pixels(lambda pixels: pixels * 1.5), "color2 are at 1.5"),
        (modify_pixels(lambda pixels: pixels * (-1, 1) + (1919, 0)), "color2 are mirrored"),
        (swap_files(2), "color1 has the view of color2"),
        (modify_pixels(lambda pixels: np.roll(pixels, 1, axis=1)), "color2 are in another order"),
        (simulate_tracks((0, 0.5, 0)), "not synchronized: color2 starts 0."),
        (modify_pixels(lambda pixels: pixels + np.array([0, 90])), "color2 has moved"),
    ],
)
def test_the_cause_is_named(tracks, expected):
    assert is_suspicious(tracks)
    assert expected in diagnose_tracks(tracks).message.partition("Correcting")[0]


@pytest.mark.parametrize("start_times_s", [(0, 9.31, -4.2), (0, -0.05)])
def test_time_offsets_are_estimated_to_a_fraction_of_a_frame(start_times_s):
    offsets_s = estimate_time_offsets(simulate_tracks(start_times_s, duration_s=20))
    np.testing.assert_allclose(offsets_s, start_times_s, atol=1 / 90)


@pytest.mark.parametrize("frame", [9, 45, 84])
def test_a_camera_that_moves_during_the_take_is_named_with_the_time(frame):
    shifts_px = 18 * (np.arange(90) >= frame)[:, None, None] * np.array([0, 1])  # One degree.
    message = describe_pose_step(modify_pixels(lambda pixels: pixels + shifts_px))
    assert message.startswith("color2") and f"at about {frame / 30:.1f} s" in message


def test_a_joint_order_that_all_views_share_gives_implausible_bones():
    tracks = modify_pixels(lambda pixels: np.roll(pixels, 1, axis=1), range(3))
    assert "times the usual" in describe_implausible_bone(synchronize_tracks(tracks))
