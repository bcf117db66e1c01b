"""The live preview's HTTP server."""

import json
import re
import threading
from urllib.error import HTTPError
from urllib.request import ProxyHandler, build_opener

import cv2
import numpy as np
import pytest

from capture.master.workflows import open_session
from capture.ui.preview import serve_preview
from tests.capture.helpers import wait_until


def test_preview_serves_every_camera_and_requires_url_token(rig):
    open_url = build_opener(ProxyHandler({})).open
    with open_session(rig.study) as session, serve_preview(session) as url:
        assert b"<title>polarrig preview" in open_url(url).read()
        cameras = [camera["name"] for camera in json.load(open_url(f"{url}state"))["cameras"]]
        assert cameras == ["polar", "color1", "depth1", "color2", "depth2"]
        for camera in cameras:
            jpeg = wait_until(lambda camera=camera: open_url(url + camera).read())
            assert cv2.imdecode(np.frombuffer(jpeg, np.uint8), cv2.IMREAD_COLOR).std() > 5
        with pytest.raises(HTTPError, match="404"):
            open_url(f"{url.rsplit('/', 2)[0]}/state")


def test_page_shows_polarization_and_never_stale_images(session, browser, monkeypatch):
    page = browser.new_page()
    page.set_default_timeout(120_000)
    released = threading.Event()
    with serve_preview(session) as url:
        page.goto(url)
        for text in ("polar: DoLP", "polar: AoLP", re.compile(r"color1: \d+ fps, focus")):
            page.get_by_text(text).wait_for()
        # The master hangs: it accepts requests, but does not answer them.
        monkeypatch.setattr(session, "get_alarms", lambda: released.wait() and [])
        try:
            page.get_by_text("The master is not responding").wait_for()
            assert "fps" not in page.inner_text("main")
        finally:
            released.set()
        page.get_by_text("polar: DoLP").wait_for()
    page.get_by_text("The master is not responding").wait_for()
    assert page.locator("figure.stalled").count() == 7 and "fps" not in page.inner_text("main")
    page.close()
