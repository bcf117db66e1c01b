"""Titled images with legends, and their layout in a figure."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import batched

import cv2
import numpy as np

from polarrig import polarization
from polarrig.utils.arrays import FloatArray, ImageArray
from polarrig.visualization import colormaps

_MIN_PANEL_WIDTH_PX = 420
_LINES_PER_PANEL_WIDTH = 16
_BACKGROUND_LEVEL = 32
_TEXT_BGR = (235, 235, 235)
_DOLP_LIMITS = (0.1, 0.2, 0.4, 1.0)
_RANGE_QUANTILE = 0.99
_DARK_FRACTION = 0.05
"""Pixels below this fraction of the white level are too noisy to select the DoLP's range."""
_FULL_BRIGHTNESS_DOLP = 0.02
_NORMAL_LEGEND = ("left", "up", "right", "down", "camera")
_LEGEND_NORMALS = np.array([(-1, 0, 0), (0, -1, 0), (1, 0, 0), (0, 1, 0), (0, 0, -1)])


@dataclass(frozen=True, eq=False)
class Panel:
    """One image of a figure."""

    title: str
    image: ImageArray
    """BGR, shape (height, width, 3)."""
    colormap: Callable[[FloatArray], ImageArray] | None = None
    """Renders the legend's bar from positions between 0 and 1, shape (height, width)."""
    legend: Sequence[str] = ()
    """Evenly spaced labels, from the legend's left end to its right end."""


def build_polarization_panels(channels: FloatArray) -> list[Panel]:
    """Render the intensity, DoLP and AoLP, with ranges that suit the image.

    Args:
        channels: Shape (height, width, 4), as `polarization.calibrated` returns them.
    """
    stokes = polarization.stokes(channels)
    intensity, degree = stokes[..., 0] / 2, polarization.dolp(stokes)
    white_level = float(np.quantile(intensity, _RANGE_QUANTILE).clip(0.01, 1).round(2))
    lit_degrees = degree[intensity > _DARK_FRACTION * white_level]
    high_degree = np.quantile(lit_degrees, _RANGE_QUANTILE) if lit_degrees.size else 0
    max_degree = _DOLP_LIMITS[np.searchsorted(_DOLP_LIMITS, high_degree)]
    return [
        Panel(
            "Intensity (fraction of full scale)",
            colormaps.render_intensity(channels / white_level),
            lambda positions: colormaps.render_intensity(positions[..., None]),
            _format_ticks(white_level, 3),
        ),
        Panel(
            "DoLP",
            colormaps.render_dolp(degree, max_degree),
            colormaps.render_dolp,
            _format_ticks(max_degree, 3),
        ),
        Panel(
            "AoLP (black is unpolarized)",
            colormaps.render_aolp(
                polarization.compute_aolp(stokes), degree / _FULL_BRIGHTNESS_DOLP
            ),
            lambda positions: colormaps.render_aolp(np.pi * positions),
            [f"{tick}°" for tick in _format_ticks(180, 5)],
        ),
    ]


def build_normal_panel(normals: FloatArray) -> Panel:
    """Render camera-frame `normals`, shape (height, width, 3), which are 0 where unlabelled."""
    if not normals.any():
        return Panel("Normal labels: none", colormaps.render_normals(normals))
    image = colormaps.render_normals(normals)
    return Panel("Normal labels", image, _render_normal_legend, _NORMAL_LEGEND)


def compose_figure(
    panels: Sequence[Panel], column_count: int = 3, width_px: int | None = None
) -> ImageArray:
    """Arrange `panels` of equal size as one BGR image.

    Args:
        panels: A multiple of `column_count` panels.
        column_count: The number of panels in each row.
        width_px: The width of each panel's image. By default, only small images are resized.
    """
    width_px = width_px or max(_MIN_PANEL_WIDTH_PX, panels[0].image.shape[1])
    rows = batched((_render_panel(panel, width_px) for panel in panels), column_count)
    return np.vstack([np.hstack(row) for row in rows])


def _render_normal_legend(positions: FloatArray) -> ImageArray:
    indices = (positions * (len(_LEGEND_NORMALS) - 1)).round().astype(int)
    return colormaps.render_normals(_LEGEND_NORMALS[indices])


def _format_ticks(maximum: float, count: int) -> list[str]:
    return [f"{tick:g}" for tick in np.linspace(0, maximum, count)]


def _render_panel(panel: Panel, width: int) -> ImageArray:
    """Return the image at `width` pixels, with its title above and its legend below."""
    height = max(1, round(panel.image.shape[0] * width / panel.image.shape[1]))
    image = cv2.resize(panel.image, (width, height), interpolation=cv2.INTER_AREA)
    line_px = width // _LINES_PER_PANEL_WIDTH
    margin_px, image_top = line_px // 3, 3 * line_px // 2
    padding = (image_top, 2 * line_px), (margin_px, margin_px), (0, 0)
    canvas = np.pad(image, padding, constant_values=_BACKGROUND_LEVEL)
    columns = canvas[:, margin_px : margin_px + width]
    _draw_text(columns, panel.title, 0, image_top - margin_px, 0.75 * line_px)
    bar_top = image_top + height + margin_px
    if panel.colormap:
        bar = panel.colormap(np.tile(np.linspace(0, 1, width), (line_px // 2, 1)))
        columns[bar_top : bar_top + len(bar)] = bar
    for index, label in enumerate(panel.legend):
        position = index / max(1, len(panel.legend) - 1)
        _draw_text(columns, label, position, bar_top + 4 * line_px // 3, 0.65 * line_px)
    return canvas


def _draw_text(
    image: ImageArray, text: str, position: float, baseline_px: int, size_px: float
) -> None:
    """Draw `text` in place, aligned left at `position` 0 and right at 1."""
    font, size = cv2.FontFace("sans"), round(size_px)
    width_px = cv2.getTextSize((0, 0), text, (0, 0), font, size)[2]
    origin = round(position * (image.shape[1] - width_px)), baseline_px
    cv2.putText(image, text, origin, _TEXT_BGR, font, size)
