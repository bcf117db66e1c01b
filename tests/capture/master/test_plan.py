"""The default recording plan."""

from capture.master.plan import list_planned_takes
from polarrig.settings.capture import CaptureSettings


def test_default_plan_matches_phspd_and_shuffles_actions_per_take():
    takes = list_planned_takes(CaptureSettings(), "subject04")
    assert len(takes) == 13 and takes[1].name == "subject04_group1_time2"
    assert takes[0].actions != takes[1].actions
    assert sorted(takes[0].actions) == sorted(takes[1].actions)
