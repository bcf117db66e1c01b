"""The review page in a browser, and its server's access control."""

import signal
import socket
import subprocess
import sys
from urllib.parse import urlsplit

import msgspec
import numpy as np
import pytest
import viser
from websockets import CloseCode, ConnectionClosed
from websockets.sync.client import connect

from annotate.labels import DiscardReason
from annotate.review.server import start_private_server
from annotate.review.verdict_guard import MIN_VIEWING_TIME_S, VerdictGuard
from annotate.storage.decisions import ReviewDecisions
from polarrig.errors import PolarrigError
from polarrig.skeleton import SmplJoint

CAMERA_MESSAGE = {
    "type": "ViewerCameraMessage", "wxyz": (1, 0, 0, 0), "position": (0, 0, 1),
    "look_at": (0, 0, 0), "up_direction": (0, 1, 0), "fov": 1.0, "near": 0.1, "far": 9.0,
    "image_height": 9, "image_width": 9,
}  # fmt: skip
"""viser accepts a client's commands only after it has received this message."""

DOUBLE_KEY_PRESS_SCRIPT = """() => [0, 1]
    .map(() => new KeyboardEvent("keydown", { key: "x", code: "KeyX", bubbles: true }))
    .forEach((event) => document.body.dispatchEvent(event))"""
"""Playwright waits for the page between two presses, which can take longer than a double press."""


def test_a_review_with_keyboard_and_mouse(study_copy, browser_page):
    def press_keys(keys, expected_status):
        for key in keys:
            browser_page.keyboard.press(key)
        browser_page.locator("#status", has_text=expected_status).wait_for()

    def wait_until_viewed():
        browser_page.wait_for_timeout(1000 * MIN_VIEWING_TIME_S)

    before = study_copy.load_labels()
    command = [
        sys.executable,
        "-m",
        "polarrig_cli",
        "review",
        study_copy.study.root,
        "--no-browser",
    ]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as process:
        try:
            browser_page.goto(process.stdout.readline().removeprefix("Review at "))
            assert browser_page.inner_text("#status h3") == study_copy.faulty_take
            assert study_copy.subject in browser_page.inner_text("#status")
            assert browser_page.locator("#cameras image").count() == 4
            assert not browser_page.query_selector("#injected")

            assert "Likely reason" in browser_page.inner_text("#status")
            left, right = (browser_page.locator(s).bounding_box() for s in ("#cameras", "#status"))
            assert right["x"] - left["x"] - left["width"] > 480

            press_keys(["Shift+L"] * 4, expected_status="frame 31 of 0\N{EN DASH}31")
            press_keys(["Shift+J"] * 4 + [*"lb"], expected_status="Marking a range")
            press_keys("ll", expected_status="range 1 to 3")
            browser_page.evaluate(DOUBLE_KEY_PRESS_SCRIPT)
            press_keys("", expected_status="Saved: frames 1 to 3 rejected.")
            press_keys("plmmm", expected_status="frame 4 of")
            press_keys("", expected_status="move the left ankle")
            press_keys("2", expected_status="Refitted: color2 muted in frame 4.")
            caption = browser_page.inner_text("#cameras .muted figcaption")
            assert caption.split() == ["2", "color2", "muted"]
            press_keys("2", expected_status="Refitted: color2 unmuted in frame 4.")
            assert not browser_page.query_selector("#cameras .muted")
            press_keys("uu", expected_status="Undone: color2 muted")

            x, y = find_handle_pixel(browser_page)
            browser_page.mouse.move(x, y)
            browser_page.mouse.down()
            browser_page.mouse.move(x, y - 15, steps=2)
            browser_page.mouse.up()
            press_keys("", expected_status="Refitted: left ankle moved in frame 4.")
            press_keys("r", expected_status="Random sample")
            wait_until_viewed()
            browser_page.keyboard.down("y")
            press_keys("", expected_status="Of 1 unflagged frames drawn at random, 0 had")
            wait_until_viewed()
            browser_page.keyboard.down("y")  # This is the held key's first repeat.
            browser_page.keyboard.up("y")
            browser_page.get_by_role("button", name="Accept (Y)").dblclick()
            press_keys("", expected_status="Of 2 unflagged frames drawn at random, 0 had")
            press_keys(["Space"], expected_status="Playing frame")
            browser_page.keyboard.press("Space")
            browser_page.locator("#playback").wait_for(state="detached")
            browser_page.get_by_role("button", name="Sample (R)").click()
            press_keys("", expected_status="Worst first")

            browser_page.get_by_label("Take").first.click()
            browser_page.get_by_role("option", name=study_copy.clean_take).click()
            press_keys("", expected_status="frame 0 of")
            press_keys("l", expected_status="frame 1 of")
            browser_page.get_by_label("Frame", exact=True).click()
            press_keys("12.5", expected_status="There is no frame 12.5, so this is frame 12.")
            press_keys(["Enter"], expected_status="frame 12 of")
            press_keys("l", expected_status="frame 13 of")
            browser_page.get_by_label("Frame", exact=True).fill("17")
            press_keys(["Escape"], expected_status="frame 17 of")
            press_keys("j", expected_status="frame 16 of")
            browser_page.click("#timeline [data-frame='21']")
            press_keys("", expected_status="frame 21 of")

            for take in (study_copy.clean_take, study_copy.faulty_take):
                assert browser_page.inner_text("#status h3") == take
                press_keys(["Shift+J"] * 4 + ["b"] + ["Shift+L"] * 4, "range 0 to 31")
                wait_until_viewed()
                press_keys("y", expected_status="Saved: frames 0 to 31 accepted.")
            assert "No other frame is left in this queue." in browser_page.inner_text("#queue")
            press_keys(["u", "u", "Space"], expected_status="Space returns to frame")
            assert not browser_page.is_visible("#disconnected")
        finally:
            process.send_signal(signal.SIGTERM)
        _, errors = process.communicate(timeout=180)
    assert (process.returncode, errors) == (0, "")
    browser_page.locator("#disconnected", has_text="open the new address").wait_for()
    with start_private_server(urlsplit(browser_page.url).port):
        browser_page.get_by_text("This address has expired").wait_for()
        assert browser_page.is_visible("#disconnected")

    after = study_copy.load_labels()
    assert np.flatnonzero(after.discards == DiscardReason.REJECTED).tolist() == [1, 2, 3]
    decisions = ReviewDecisions.load(study_copy.study, study_copy.faulty_take)
    assert [edit.kind for edit in decisions.edits] == ["move"]
    other_decisions = ReviewDecisions.load(study_copy.study, study_copy.clean_take)
    history = decisions.history + other_decisions.history
    assert sorted(decision.kind for decision in history) == ["accept", "accept", "move", "reject"]
    displacement_m = (after.joints - before.joints)[4, SmplJoint.LEFT_ANKLE]
    assert 0.02 < displacement_m[2] < 0.1
    assert np.abs(displacement_m[:2]).max() < 0.02


def find_handle_pixel(browser_page):
    """Return the screen position of a point on the drag handle's upward arrow."""
    return np.array(
        browser_page.evaluate("""() => {
            const { camera, canvas, nodeRefFromName } = window.__viserMutable;
            const handle = nodeRefFromName["/world/handle"];
            const point = handle.localToWorld(handle.position.clone().set(0, 0, 0.17));
            point.project(camera);
            const box = canvas.getBoundingClientRect();
            return [box.x + box.width * (1 + point.x) / 2, box.y + box.height * (1 - point.y) / 2];
        }""")
    )


def test_a_verdict_is_refused_until_the_previous_result_was_visible():
    guard = VerdictGuard()
    assert guard.admit_verdict(0)
    guard.record_change()
    assert not guard.admit_verdict(5)
    guard.record_drawing(6)
    assert not any(guard.admit_verdict(time_s) for time_s in np.arange(6, 9, 0.03))
    assert guard.admit_verdict(9.5)


def test_a_port_that_is_in_use_is_refused():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        with (
            pytest.raises(PolarrigError, match=f"port {port}: .*in use"),
            start_private_server(port),
        ):
            pass


@pytest.mark.parametrize("path", ["", "/guess"])
def test_a_client_without_the_secret_can_neither_receive_nor_send(path):
    with start_private_server(0) as (server, address):
        triggered_events = []
        command = server.gui.add_command("Reject")
        command.on_trigger(triggered_events.append)
        secret_url = address.partition("websocket=")[2]
        messages = [CAMERA_MESSAGE, {"type": "CommandTriggerMessage", "uuid": command._impl.uuid}]

        def exchange_messages(url):
            with connect(url, subprotocols=[f"viser-v{viser.__version__}"], proxy=None) as client:
                for message in messages:
                    client.send(msgspec.msgpack.encode(message))
                return client.recv(timeout=60)

        with pytest.raises(ConnectionClosed) as rejection:
            exchange_messages(secret_url.rpartition("/")[0] + path)
        assert rejection.value.rcvd.code == CloseCode.POLICY_VIOLATION
        assert exchange_messages(secret_url)
        assert server.get_host() == "127.0.0.1"
    assert [event.client_id for event in triggered_events] == [1]
