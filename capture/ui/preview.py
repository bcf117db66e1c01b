"""A local HTTP server that shows every camera's live image in a browser on the master."""

import json
import secrets
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib.resources import files

from capture.master.session import CaptureSession
from polarrig.geometry.camera import CameraKind

_TOKEN_BYTES = 12
_SHUTDOWN_POLL_INTERVAL_S = 0.1


def _build_camera_state(
    session: CaptureSession, camera: str, kind: CameraKind, fps: float
) -> dict[str, object]:
    preview = session.master.get_preview(camera)
    return {
        "name": camera,
        "kind": kind,
        "fps": fps,
        "views": ["image", "dolp", "aolp"] if kind == "polarization" else ["image"],
        "histogram": preview.message.histogram if preview else (),
        "focus": preview.message.focus if preview else None,
    }


def _build_page_state(session: CaptureSession) -> dict[str, object]:
    """Return the JSON that `data/preview.html` polls."""
    log = session.active_take
    cameras = [
        _build_camera_state(session, camera, kind, heartbeat.fps.get(camera, 0) if heartbeat else 0)
        for node, heartbeat in session.master.get_heartbeats().items()
        for kind, camera in session.settings.nodes[node].get_camera_names(node).items()
    ]
    return {
        "recording": log.name if log else None,
        "action": log.actions[-1][0] if log and log.actions else None,
        "alarms": [str(alarm) for alarm in session.get_alarms()],
        "cameras": cameras,
    }


def _get_resource(session: CaptureSession, name: str) -> tuple[str, bytes | None]:
    """Return the content type and body of the page, of its state, or of a camera's image."""
    if name == "":
        return "text/html; charset=utf-8", (files("capture") / "data/preview.html").read_bytes()
    if name == "state":
        return "application/json", json.dumps(_build_page_state(session)).encode()
    camera, _, view = name.partition("/")
    preview = session.master.get_preview(camera, view or "image")
    return "image/jpeg", preview.jpeg if preview else None


@contextmanager
def serve_preview(session: CaptureSession) -> Iterator[str]:
    """Serve the preview page on the loopback interface, and yield its URL.

    The URL contains a random token, which denies access to other users and other web pages.
    """
    prefix = f"/{secrets.token_urlsafe(_TOKEN_BYTES)}/"

    class PreviewRequestHandler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            if not secrets.compare_digest(self.path[: len(prefix)].encode(), prefix.encode()):
                return self.send_error(HTTPStatus.NOT_FOUND)
            content_type, body = _get_resource(session, self.path[len(prefix) :])
            with suppress(ConnectionError):  # The browser has closed the page.
                self.send_response(HTTPStatus.OK if body else HTTPStatus.NO_CONTENT)
                self.send_header("Content-Type", content_type)
                self.send_header("Cache-Control", "no-store")
                self.send_header("X-Content-Type-Options", "nosniff")
                self.end_headers()
                self.wfile.write(body or b"")

        def log_message(self, *_: object) -> None:
            """Discard the access log, which would overwrite the console."""

    with ThreadingHTTPServer(("127.0.0.1", 0), PreviewRequestHandler) as server:
        threading.Thread(
            target=server.serve_forever, args=(_SHUTDOWN_POLL_INTERVAL_S,), daemon=True
        ).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}{prefix}"
        finally:
            server.shutdown()
