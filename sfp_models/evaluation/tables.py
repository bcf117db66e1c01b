"""Formatting of scores as the four tables of Zou et al. 2020, above the paper's own results."""

from collections.abc import Iterator, Sequence

from rich import box
from rich.table import Table
from rich.text import Text

from sfp_models.evaluation.run import EvaluationScores

LEGEND = """\
20 joints / 24 joints: without and with the hands and feet.
true, predicted translation: the source of the body's position.
normals blanked: the same network, with zeros in place of the normals.
body, clothed: before and after the mesh is deformed to match the normals.
Zou et al. 2020: the published results on their simulated set and on real PHSPD
images. They used other data and full training, so they only indicate the scale."""

_PUBLISHED_SIMULATED = "Zou et al. 2020, simulated"
_PUBLISHED_REAL = "Zou et al. 2020, real"

type _Row = Sequence[str]


def build_tables(runs: Sequence[EvaluationScores]) -> list[Table]:
    """Build the tables of normal error, joint error, normal ablation and surface error.

    Args:
        runs: The scores of one or more runs. Each gets a row, and the first supplies the baselines.
    """
    body_runs = [run for run in runs if "mean_pose_24_mm" in run.figures]
    return [
        _build_normal_table(runs),
        _build_joint_table(body_runs),
        _build_ablation_table(body_runs),
        _build_surface_table(body_runs),
    ]


def _build_normal_table(runs: Sequence[EvaluationScores]) -> Table:
    rows = [(run.run_name, _format_metric(run, "normals_deg")) for run in runs]
    return _build_table(
        ("1. Normals: mean angular error", "degrees"),
        [*rows, ("linear method", _format_metric(runs[0], "linear_deg"))],
        [(_PUBLISHED_SIMULATED, "7.10"), (_PUBLISHED_REAL, "20.75")],
    )


def _build_joint_table(runs: Sequence[EvaluationScores]) -> Table:
    rows = [row for run in runs for row in _build_joint_rows(run)]
    if runs:
        rows.append(("mean pose", _format_joint_errors(runs[0], "mean_pose"), "-"))
    return _build_table(
        ("2. Joints: mm\n20 joints / 24 joints", "true\ntranslation", "predicted\ntranslation"),
        rows,
        [(_PUBLISHED_SIMULATED, "67.3/75.9", "-"), (_PUBLISHED_REAL, "66.3/74.5", "74.6/81.9")],
    )


def _build_joint_rows(run: EvaluationScores) -> Iterator[_Row]:
    """Yield the networks' own errors and then, if they were measured, the refined ones."""
    detected = f"{run.figures.get('detected_percent', 0):.0f}% of frames"
    for title, prefix in (
        (run.run_name, ""),
        (f"  fitted to the image, {detected}", "refined_"),
        ("  with the height given", "known_height_"),
    ):
        if f"{prefix}true_translation_24_mm" in run.figures:
            names = f"{prefix}true_translation", f"{prefix}predicted_translation"
            yield title, *(_format_joint_errors(run, name) for name in names)


def _build_ablation_table(runs: Sequence[EvaluationScores]) -> Table:
    return _build_table(
        (
            "3. Joints by normals: mm\n20 joints / 24 joints",
            "trained without\nnormals",
            "normals\nblanked",
            "with\nnormals",
        ),
        [_build_ablation_row(run, runs) for run in runs if run.recipe.body.normals],
        [
            (_PUBLISHED_SIMULATED, "83.4/94.0", "-", "67.3/75.9"),
            (_PUBLISHED_REAL, "84.4/96.4", "-", "66.3/74.5"),
        ],
    )


def _build_ablation_row(run: EvaluationScores, runs: Sequence[EvaluationScores]) -> _Row:
    """Compare `run` with the first of `runs` whose recipe differs only in `body.normals`."""
    settings = run.recipe.changed({"body.normals": False}).model_dump(exclude={"name"})
    ablations = (other for other in runs if other.recipe.model_dump(exclude={"name"}) == settings)
    ablation = next(ablations, None)
    return (
        run.run_name,
        _format_joint_errors(ablation, "true_translation") if ablation else "-",
        _format_joint_errors(run, "normals_withheld"),
        _format_joint_errors(run, "true_translation"),
    )


def _build_surface_table(runs: Sequence[EvaluationScores]) -> Table:
    rows = [
        (
            run.run_name,
            _format_metric(run, "naked_surface_mm"),
            _format_metric(run, "clothed_surface_mm"),
        )
        for run in runs
    ]
    return _build_table(
        ("4. Surface, after scaled ICP: mm", "body", "clothed"),
        rows,
        [(_PUBLISHED_REAL, "41.10", "38.92")],
    )


def _format_metric(run: EvaluationScores, name: str) -> str:
    return f"{run.figures[name]:.2f}" if name in run.figures else "-"


def _format_joint_errors(run: EvaluationScores, prefix: str) -> str:
    return "/".join(f"{run.figures[f'{prefix}_{count}_mm']:.1f}" for count in (20, 24))


def _build_table(header: _Row, rows: Sequence[_Row], published_rows: Sequence[_Row]) -> Table:
    table = Table(header[0], box=box.SIMPLE_HEAD)
    for title in header[1:]:
        table.add_column(title, justify="right")
    for row in rows:
        table.add_row(*map(Text, row))  # `Text` keeps a run's name from being read as markup.
    for row in published_rows:
        table.add_row(*row, style="dim")
    return table
