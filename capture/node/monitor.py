"""The periodic inspection of a node's newest frames, for the master's alarms and previews."""

import time

from capture.network.connection import ZmqConnection
from capture.network.messages import PreviewImage
from capture.node.acquisition import SensorAcquisition
from capture.node.interference import InterferenceDetector
from capture.node.previews import encode_previews, encode_snapshot
from capture.node.recorder import TimestampedFrame

_SNAPSHOT_INTERVAL_S = 0.9


class FrameMonitor:
    """Inspects the frames of `acquisition`.

    Attributes:
        is_depth_disturbed: Whether the last depth image showed interference.
    """

    def __init__(self, acquisition: SensorAcquisition) -> None:
        self.is_depth_disturbed = False
        self._acquisition = acquisition
        self._interference_detector = InterferenceDetector()
        self._last_snapshot_s = -float("inf")

    def process_frames(self, connection: ZmqConnection) -> None:
        """Check the depth for interference, and send the snapshots and previews that are due."""
        command, now_s = self._acquisition.command, time.monotonic()
        if is_snapshot_due := now_s - self._last_snapshot_s >= _SNAPSHOT_INTERVAL_S:
            self._last_snapshot_s = now_s
        is_disturbed = False
        for timestamped in self._list_recent_frames():
            camera, frame = timestamped.camera, timestamped.frame
            if frame.kind == "depth":
                is_disturbed = self._interference_detector.check_image(frame.sample)
            elif is_snapshot_due:
                message = PreviewImage(camera=camera, view="snapshot")
                connection.send_message(message, encode_snapshot(frame))
            if command and command.preview:
                for message, jpeg in encode_previews(camera, frame):
                    connection.send_message(message, jpeg)
        self.is_depth_disturbed = is_disturbed

    def _list_recent_frames(self) -> list[TimestampedFrame]:
        """Return the newest frame of each camera that has not stalled."""
        acquisition, latest_frames = self._acquisition, self._acquisition.latest_frames
        return [
            latest_frames[kind]
            for kind, camera in acquisition.camera_names.items()
            if kind in latest_frames and acquisition.fps.get(camera)
        ]
