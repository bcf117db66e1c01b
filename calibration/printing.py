"""Export of the calibration board as a PDF at its true size."""

from io import BytesIO
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import PathPatch
from matplotlib.path import Path as DrawingPath

from polarrig.board import CalibrationBoard
from polarrig.errors import PolarrigError
from polarrig.utils.arrays import FloatArray
from polarrig.utils.files import write_atomically

PAPER_SIZES_MM = {
    "A4": (210, 297), "A3": (297, 420), "A2": (420, 594), "A1": (594, 841), "A0": (841, 1189),
}  # fmt: skip

_MM_PER_INCH = 25.4
_MIN_MARGIN_MM = 10


def save_board(board: CalibrationBoard, path: Path | str) -> str:
    """Write the board as a PDF, on the smallest paper that leaves a white margin.

    Args:
        board: The board, as from `polarrig.board.CalibrationBoard.from_string`.
        path: The `.pdf` file to write.

    Returns:
        The paper size: its ISO name, or its dimensions if it is larger than A0.

    Raises:
        PolarrigError: If `path` does not end in `.pdf`.
    """
    if (path := Path(path)).suffix.lower() != ".pdf":
        raise PolarrigError(f"{path} must end in .pdf, because a PDF keeps its size in print.")
    paper_name, page_mm = _choose_paper(board)
    size_mm = board.size_m * 1000
    margin_mm = (page_mm - size_mm) / 2

    figure = Figure(figsize=tuple(page_mm / _MM_PER_INCH))
    axes = figure.add_axes((0, 0, 1, 1), xlim=(0, page_mm[0]), ylim=(page_mm[1], 0))
    axes.set_axis_off()
    cells_mm = board.compute_black_cells() * 1000
    unit_square = np.array([[0, 0], [1, 0], [1, 1], [0, 1]])
    polygons = margin_mm + cells_mm[:, None, :2] + cells_mm[:, None, 2:] * unit_square
    # A single compound path avoids hairline gaps between a marker's cells.
    pattern = DrawingPath.make_compound_path_from_polys(polygons)
    axes.add_patch(PathPatch(pattern, facecolor="black", linewidth=0, snap=False))
    axes.text(
        page_mm[0] / 2,
        page_mm[1] - margin_mm[1] / 3,
        f"{board}    Print at 100%: the pattern must measure {size_mm[0]:g} x {size_mm[1]:g} mm.",
        size=min(page_mm[0] / 35, margin_mm[1] * 0.6),
        ha="center",
        color="0.5",
    )
    # The PDF is rendered in memory, because Matplotlib crashes if it writes to a full disk.
    figure.savefig(pdf := BytesIO(), format="pdf")
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(pdf.getvalue())
    return paper_name


def _choose_paper(board: CalibrationBoard) -> tuple[str, FloatArray]:
    """Return the paper's name, and its width and height in mm in the board's orientation."""
    size_mm = board.size_m * 1000
    # A checkerboard is detected by its outer squares, and so needs a wider margin.
    margin_in_squares = 0.25 if board.dictionary else 0.5
    required_mm = size_mm + 2 * max(_MIN_MARGIN_MM, board.square_m * 1000 * margin_in_squares)
    for name, portrait_mm in PAPER_SIZES_MM.items():
        page_mm = np.array(portrait_mm if size_mm[0] <= size_mm[1] else portrait_mm[::-1])
        if (page_mm >= required_mm).all():
            return name, page_mm
    return f"{required_mm[0]:.0f} x {required_mm[1]:.0f} mm", required_mm
