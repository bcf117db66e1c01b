"""Which takes count, and how `polarrig mark` changes that."""

import json
import shutil
from pathlib import Path

import pytest

from calibration.board_takes import select_board_takes
from polarrig import PolarrigError, Study, mark_takes
from polarrig.selection import ExclusionReason
from polarrig.take import RecordedSource, TakeInfo

STORED_LOG_PATH = Path(__file__).parents[1] / "stored/v1/study/takes/walk/recording.json"
DEFECTS = ["color1 was saturated."]


@pytest.fixture
def study(tmp_path):
    return Study.open_or_create(tmp_path)


def add_recording(study, name, *, subject="ann", purpose="subject", **log_values):
    """Add a take of two frames, whose capture log has the verdict keep by default."""
    shared = {"name": name, "subject": subject, "purpose": purpose}
    study.add_take(TakeInfo(**shared, calibration=None, source=RecordedSource()))
    log = json.loads(STORED_LOG_PATH.read_text()) | shared | {"simulated": False} | log_values
    (study.get_take_directory(name) / "recording.json").write_text(json.dumps(log))
    for path in STORED_LOG_PATH.parent.glob("*.mcap"):
        shutil.copy(path, study.get_take_directory(name))


def find_reasons(study):
    study = Study.open(study.root)
    return {name: study.find_exclusion_reason(name) for name in study.take_names()}


def test_redo_rehearsal_and_withdrawn_takes_do_not_count_beside_real_ones(study):
    cameras = {"depth1": {"frames": 90, "dropped": 10}}
    add_recording(study, "good")
    add_recording(study, "defective", flaws=DEFECTS)
    add_recording(
        study, "dropped", summary={"frames": 90, "dropped": 10, "skew_ms": None, "cameras": cameras}
    )
    add_recording(study, "overruled", flaws=DEFECTS, kept=True)
    add_recording(study, "refused", kept=False)
    add_recording(study, "rehearsal", simulated=True)
    add_recording(study, "withdrawn", subject="bob")
    study.settings_path.write_text("[subjects.bob]\nwithdrawn = true")
    assert find_reasons(study) == {
        **dict.fromkeys(["good", "overruled"]),
        **dict.fromkeys(["defective", "dropped", "refused"], ExclusionReason.REDO),
        "rehearsal": ExclusionReason.REHEARSAL,
        "withdrawn": ExclusionReason.WITHDRAWN,
    }
    assert mark_takes(study.root, ["withdrawn", "rehearsal"], excluded=False) == {
        "withdrawn": ExclusionReason.WITHDRAWN,
        "rehearsal": None,
    }


def test_a_rehearsal_with_an_automatic_redo_counts_until_another_one_is_kept(study):
    add_recording(study, "board", purpose="board", simulated=True)
    add_recording(study, "slow", simulated=True, flaws=DEFECTS)
    add_recording(study, "refused", simulated=True, kept=False)
    assert find_reasons(study) == {"board": None, "slow": None, "refused": ExclusionReason.REDO}
    add_recording(study, "good", simulated=True)
    assert find_reasons(study)["slow"] == ExclusionReason.REDO


def test_marks_override_the_log_and_leave_the_take_unchanged(run_cli, study):
    add_recording(study, "walk 1.b", flaws=DEFECTS)
    contents = {path: path.read_bytes() for path in study.root.glob("takes/*/*")}
    for option, expected_output in [
        ("--keep", "counts"),
        ("--exclude", "marked as excluded"),
        ("--keep", "marked as excluded"),
        ("--include", "counts"),
        ("--redo", "verdict is redo"),
        ("--include", "counts"),
        ("--reset", "verdict is redo"),
    ]:
        assert expected_output in run_cli("mark", study.root, "walk 1.b", option).output
    assert Study.open(study.root).settings.takes == {}
    assert {path: path.read_bytes() for path in contents} == contents


def test_a_reset_keeps_the_clock_corrections_and_the_people(study):
    add_recording(study, "walk")
    kept = {"time_offsets_s": {"a": 0.5}, "clock_drifts_ppm": {"a": 20.0}, "people": ("ann", "bob")}
    with study.editing() as settings:
        settings["takes"] = {"walk": kept | {"verdict": "redo", "excluded": True}}
    assert mark_takes(study, ["walk"], reset=True) == {"walk": None}
    assert Study.open(study.root).settings.takes["walk"].model_dump(exclude_none=True) == kept


def test_an_unknown_name_or_a_missing_change_is_refused(run_cli, study):
    add_recording(study, "walk")
    assert "no take 'wlak'" in run_cli("mark", study.root, "wlak", "--redo", status=1).output
    assert "No change" in run_cli("mark", study.root, "walk", status=1).output
    with pytest.raises(PolarrigError, match="'keep' or 'redo'"):
        mark_takes(study, ["walk"], verdict="discard")
    study.settings_path.write_text("[takes.wlak]\nexcluded = true")
    assert "the nearest is 'walk'" in run_cli("annotate", study.root, status=1).output


def test_an_uncollected_recording_reserves_its_name(study):
    add_recording(study, "walk")
    (study.get_take_directory("walk") / "take.json").unlink()
    with pytest.raises(PolarrigError, match="waits for `polarrig collect`"):
        study.require_unused_take_name("walk")


def test_status_names_the_reason_and_a_named_take_is_refused_with_the_remedy(run_cli, study):
    add_recording(study, "defective", flaws=DEFECTS)
    add_recording(study, "rehearsal", simulated=True)
    rows = json.loads(run_cli("status", study.root, "--json").output)["takes"]
    assert [(row["state"], row["verdict"]) for row in rows] == [
        ("redo", "redo"),
        ("rehearsal", "keep"),
    ]
    for command in ("status", "annotate"):
        assert "defective: left out, because its verdict" in run_cli(command, study.root).output
    assert "--include" in run_cli("annotate", study.root, "rehearsal", status=1).output


def test_calibration_selects_no_redo_or_rehearsal_board_take(study):
    add_recording(study, "board1", purpose="board")
    add_recording(study, "board2", purpose="board", flaws=DEFECTS)
    add_recording(study, "board3", purpose="board", simulated=True)
    assert select_board_takes(study, ()) == ("board1",)
    with pytest.raises(PolarrigError, match=r"board2: .* verdict is redo"):
        select_board_takes(study, ["board2"])
    mark_takes(study, ["board1"], excluded=True)
    with pytest.raises(PolarrigError, match="No board take counts"):
        select_board_takes(study, ())


def test_a_real_take_does_not_fall_back_to_a_rehearsals_calibration(tmp_path):
    (tmp_path / "study.toml").write_text('calibration = "v1"\nrehearsal_calibration = "v1"')
    add_recording(study := Study.open(tmp_path), "walk")
    with pytest.raises(PolarrigError, match="has no calibration"):
        study.get_calibration_name(study.read_take_info("walk"))


def test_status_lists_the_other_takes_beside_a_damaged_capture_log(run_cli, study):
    for name in ("damaged", "intact", "uncollected"):
        add_recording(study, name)
    (study.get_take_directory("uncollected") / "take.json").unlink()
    for name in ("damaged", "uncollected"):
        (study.get_take_directory(name) / "recording.json").write_text("{")
    rows = json.loads(run_cli("status", study.root, "--json").output)["takes"]
    assert [row["state"] for row in rows] == ["unreadable", "not annotated", "unreadable"]
    assert "recording.json is damaged" in rows[0]["error"]
