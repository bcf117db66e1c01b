"""The content of the operator's screen, and the effect of each key."""

import time

from rich.console import Console

from capture.master.collection import collect_take
from capture.master.plan import list_planned_takes
from capture.master.workflows import open_session, record_take
from capture.ui.console import OperatorConsole
from tests.capture.helpers import wait_until


def render_screen(console):
    terminal = Console(width=100)
    with terminal.capture() as captured:
        terminal.print(console.update_screen())
    return captured.get()


def test_console_follows_plan_and_saves_action_times(rig, session):
    subject = "[bold]ann"  # It must not be interpreted as rich markup.
    name = f"{subject}_group1_time1"
    console = OperatorConsole(session, [subject, "bob"], "the preview URL")
    actions = list_planned_takes(session.settings, subject)[0].actions
    assert f"Next: {name}" in render_screen(console) and "0 of 13 kept" in render_screen(console)

    console.handle_key(" ")
    assert f"Now:  {actions[0]}" in render_screen(console)
    wait_until(lambda: session.master.read_time_ns() > session.active_take.interval.start_ns + 5e8)
    console.handle_key("n")
    assert f"Now:  {actions[1]}" in render_screen(console)
    time.sleep(0.3)
    console.handle_key(" ")
    wait_until(lambda: f"{name}: REDO" in render_screen(console))
    assert session.logs[name].defects == (f"Actions not started: {', '.join(actions[2:])}.",)

    console.handle_key("k")
    assert f"{name}: KEEP" in render_screen(console)
    assert f"Next: {subject}_group1_time2" in render_screen(console)
    console.handle_key("r")
    assert f"Next: {name}" in render_screen(console)
    console.handle_key("\t")
    assert "Next: bob_group1_time1" in render_screen(console)
    console.close()

    collect_take(session, name)
    first, second = rig.study.read_take_info(name).actions
    assert (first.name, second.name) == actions[:2]
    assert first.start_s == 0 and 0.4 < first.end_s == second.start_s < second.end_s - 0.3


def test_restarted_console_resumes_with_last_subject(rig):
    with open_session(rig.study) as session:
        take = list_planned_takes(session.settings, "second")[0]
        record_take(session, take, 0.1, ready_timeout_s=60)
    with open_session(rig.study) as session:
        console = OperatorConsole(session, ["left early", "second"], "")
        assert "Next: second_" in render_screen(console)
