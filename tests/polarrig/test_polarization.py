"""Tests of the polarization model against Fresnel's equations and real mosaics."""

import cv2
import numpy as np
import pytest

from polarrig import polarization
from polarrig.errors import PolarrigError
from polarrig.geometry.camera import Polarimetry
from polarrig.geometry.transforms import normalize_vectors

OPTICAL_AXIS = np.array([0.0, 0.0, 1.0])


def apply_malus_law(mean, degree, angle_deg, polarizers_deg=polarization.POLARIZER_ANGLES_DEG):
    return mean * (1 + degree * np.cos(2 * np.radians(np.array(polarizers_deg) - angle_deg)))


def compute_aolp_deg(channels):
    return np.degrees(polarization.compute_aolp(polarization.stokes(channels)))


def compute_fresnel_reflectances(zenith, refractive_index=1.5):
    refraction_angle = np.arcsin(np.sin(zenith) / refractive_index)
    s_reflectance = np.sin(zenith - refraction_angle) ** 2 / np.sin(zenith + refraction_angle) ** 2
    p_reflectance = np.tan(zenith - refraction_angle) ** 2 / np.tan(zenith + refraction_angle) ** 2
    return s_reflectance, p_reflectance


@pytest.mark.parametrize("zenith", np.radians([10, 30, 56, 80]))
def test_diffuse_and_specular_reflection_follow_fresnel_equations(zenith):
    # The azimuth is 30 degrees.
    normal = np.array([np.sin(zenith) * 0.75**0.5, -np.sin(zenith) / 2, -np.cos(zenith)])
    s_reflectance, p_reflectance = compute_fresnel_reflectances(zenith)
    diffuse = polarization.compute_reflected_channels(normal, OPTICAL_AXIS, 0.4)
    specular = polarization.compute_reflected_channels(normal, OPTICAL_AXIS, 0.0, 0.4)
    assert diffuse == pytest.approx(
        apply_malus_law(
            0.4, (s_reflectance - p_reflectance) / (2 - s_reflectance - p_reflectance), 30
        )
    )
    assert specular == pytest.approx(
        apply_malus_law(0.4, (s_reflectance - p_reflectance) / (s_reflectance + p_reflectance), 120)
    )


@pytest.mark.parametrize("refractive_index", [1.3, 1.5, 1.8])
def test_zenith_is_recovered_from_the_degree_of_polarization(refractive_index):
    zenith = np.linspace(0, np.pi / 2, 200)
    normals = np.column_stack([np.sin(zenith), 0 * zenith, -np.cos(zenith)])
    stokes = polarization.stokes(
        polarization.compute_reflected_channels(
            normals, OPTICAL_AXIS, 0.5, refractive_index=refractive_index
        )
    )
    assert np.arccos(
        -polarization.compute_upward_normal(stokes, refractive_index)[2]
    ) == pytest.approx(zenith, abs=1e-6)


def test_ambiguous_normals_include_the_true_normal_far_off_axis():
    rng = np.random.default_rng(0)
    rays = np.c_[rng.uniform(-0.5, 0.5, (2000, 2)), np.ones(2000)]
    normals = normalize_vectors(rng.normal(size=(2000, 3)))
    normals *= -np.sign((normals * rays).sum(-1, keepdims=True))
    candidates = polarization.ambiguous_normals(
        polarization.compute_reflected_channels(normals, rays, 0.5), rays
    )
    assert np.linalg.norm(np.array(candidates) - normals, axis=-1).min(0).max() < 1e-5


def test_reflection_at_normal_incidence_is_unpolarized():
    ray = np.array([0.3, -0.2, 1])
    assert polarization.compute_reflected_channels(
        -normalize_vectors(ray), ray, 0.5
    ) == pytest.approx([0.5] * 4)


def test_dark_saturated_and_impossible_pixels_give_unit_normals():
    image = np.array([[[0, 0, 0, 0], [255, 255, 240, 250], [200, 0, 0, 0]]], np.uint8)
    channels = polarization.calibrated(image, Polarimetry(dark_level=0.02))
    with np.errstate(all="raise"):
        first, second = polarization.ambiguous_normals(channels, OPTICAL_AXIS)
    assert first[0, :2] == pytest.approx(np.tile(-OPTICAL_AXIS, (2, 1)), abs=1e-3)
    assert np.linalg.norm([first, second], axis=-1) == pytest.approx(1)


def test_intensity_gradient_demosaics_to_unpolarized_light():
    rows, columns = np.mgrid[:20, :24]
    mosaic = (1000 + 900 * rows + 1300 * columns).astype(np.uint16)
    channels = polarization.demosaic_image(mosaic)[1:-1, 1:-1]
    assert polarization.dolp(polarization.stokes(channels)).max() < 1e-5
    assert channels[0, 0] * 65535 == pytest.approx([1000 + 2200 * 2.5] * 4)


def test_mosaic_round_trip_preserves_linear_channels():
    rows, columns = np.mgrid[:10, :12]
    channels = (0.2 + 0.01 * rows + 0.03 * columns)[..., None] * apply_malus_law(1, 0.3, 70)
    demosaiced = polarization.demosaic_image(polarization.sample_mosaic(channels))
    assert demosaiced[1:-1, 1:-1] == pytest.approx(channels[1:-1, 1:-1], abs=1e-6)


@pytest.mark.parametrize("sign", [1, -1])
def test_calibration_inverts_the_sensor_response(sign):
    polarimetry = Polarimetry(0.02, (1.03, 0.98, 1.0, 0.99), angle_zero_deg=12, angle_sign=sign)
    actual_deg = 12 + sign * np.array(polarization.POLARIZER_ANGLES_DEG)
    reading = 0.02 + np.array(polarimetry.gains) * apply_malus_law(0.4, 0.3, 70, actual_deg)
    ideal = apply_malus_law(0.4, 0.3, 70)
    assert polarization.apply_sensor_response(ideal, polarimetry) == pytest.approx(
        reading, abs=1e-6
    )
    assert polarization.calibrated(reading[None, None], polarimetry)[0, 0] == pytest.approx(
        ideal, 1e-5
    )


@pytest.mark.parametrize("shape", [(4, 4, 3), (5, 4)])
def test_image_with_invalid_mosaic_shape_is_rejected(shape):
    with pytest.raises(PolarrigError, match="not a polarization mosaic"):
        polarization.demosaic_image(np.zeros(shape, np.uint8))


@pytest.mark.parametrize(("x", "expected_deg"), [(402, 83), (1028, 44), (1554, -5), (2104, -45)])
def test_real_polarizing_filters_have_the_expected_angles(real_data, x, expected_deg):
    mosaic = cv2.imread(str(real_data / "mosaics/polarizer_IMX250MZR.png"), cv2.IMREAD_UNCHANGED)
    filter_channels = polarization.calibrated(mosaic)[532:572, x // 2 - 20 : x // 2 + 20].mean(
        (0, 1)
    )
    assert abs((compute_aolp_deg(filter_channels) - expected_deg + 90) % 180 - 90) < 1.5
    assert 0.35 < polarization.dolp(polarization.stokes(filter_channels)) < 0.53


def test_demosaicing_improves_channel_consistency_of_a_real_mosaic(real_data):
    """I0 + I90 = I45 + I135 for ideal channels. Misregistration violates this, most at edges."""
    mosaic = cv2.imread(str(real_data / "mosaics/fruits_IMX250MZR.png"), cv2.IMREAD_UNCHANGED)
    registered, raw = polarization.demosaic_image(mosaic), polarization.split_mosaic(mosaic) / 255
    assert np.std(registered @ [1, -1, 1, -1]) < 0.8 * np.std(raw @ [1, -1, 1, -1])
    assert np.abs(polarization.convert_to_grayscale(mosaic) - 255 * raw.mean(-1)).max() < 0.51
