"""A recording session: it starts, monitors, stops and evaluates the takes of one study."""

import itertools
import logging
import secrets
import time
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from capture.master.displacement import (
    DisplacementMonitor,
    find_reference_directory,
    get_background_directory,
)
from capture.master.health import Alarm, find_alarms
from capture.master.plan import PlannedTake, list_remaining_actions, validate_take
from capture.master.server import MasterServer, NodeError, compute_rig_epoch_ns
from capture.network.messages import Heartbeat, RecordingInterval, StorageRequest
from capture.storage.node_storage import StreamTimes
from capture.storage.statistics import compute_recording_statistics
from capture.storage.take_log import TakeLog, load_all_take_logs
from polarrig.errors import PolarrigError
from polarrig.settings import SubjectSettings
from polarrig.settings.capture import CaptureSettings
from polarrig.study import Study

logger = logging.getLogger(__name__)

START_DELAY_NS = 500_000_000
"""A take starts this far in the future, so that every node receives its command in time."""

_STOP_DELAY_NS = 100_000_000
_FLUSH_TIMEOUT_S = 7.0
_SIMULATED_READY_TIMEOUT_S, _SIMULATED_FLUSH_TIMEOUT_S = 60.0, 600.0
"""Simulated nodes share the CPU with all other programs, and may queue a whole take."""
_PHASE_LOCK_TIMEOUT_S = 3.0
_WAIT_POLL_INTERVAL_S = 0.02


@dataclass(frozen=True)
class SimulatedRigConfig:
    """The configuration of simulated nodes. A session uses it instead of the study's own."""

    key_directory: Path
    """The parent of the simulated nodes' `keys` directory."""
    settings: CaptureSettings
    calibration: str | None
    latency_ns: Mapping[str, int]
    """The true latencies by camera name, which apply until a sync take has measured them."""
    show_scene: Callable[[PlannedTake], None]
    """Makes the sensors replay the scene of a take. It blocks while that is rendered."""
    triggered: bool = True
    """Whether the polarization sensors follow their triggers, or else keep their own phase."""


class CaptureSession:
    """The master's state while it records into a study. Create it with `open_session`.

    Any thread may read it, but only one thread at a time may modify it.

    Attributes:
        logs: Take logs by take name, oldest first. Simulated and real takes are never mixed.
        active_take: The log of the take that is being recorded. It is set from the start if the
            previous master crashed during a take, which the nodes have continued to record.
        master: The network server.
    """

    def __init__(self, study: Study, simulated_rig: SimulatedRigConfig | None = None) -> None:
        self.study = study
        self.simulated_rig = simulated_rig
        self.settings = simulated_rig.settings if simulated_rig else study.settings.capture
        logs = [log for log in load_all_take_logs(study) if log.simulated == bool(simulated_rig)]
        self.logs = {log.name: log for log in logs}
        self.active_take = next((log for log in logs if log.statistics is None), None)
        epoch_ns = compute_rig_epoch_ns(self.active_take.epoch_ns if self.active_take else None)
        self.master = MasterServer(self.settings, epoch_ns)
        if self.active_take and self.active_take.epoch_ns != epoch_ns:
            # The PC has rebooted. End the take, because timestamps of two epochs do not match.
            interval = self.active_take.interval.truncate_at(self.master.read_time_ns())
            self.active_take = self.active_take.copy_with(interval=interval)
        self.master.interval = self.active_take.interval if self.active_take else None
        self.master.latency_ns = self.latency_ns or {}
        self._poll_count = 0
        self._alarm_counts: Counter[Alarm] = Counter()
        self._displacements = self._create_displacement_monitor()

    @property
    def calibration(self) -> str | None:
        """The name of the calibration that new takes are assigned."""
        if self.simulated_rig:
            return self.simulated_rig.calibration
        return self.study.settings.real_calibration

    @property
    def latency_ns(self) -> dict[str, int] | None:
        """Latencies by camera name, from the settings or else the last sync take that was kept.

        It is empty if the rig needs no latencies, and None if they are unknown.
        """
        if self.settings.latency_ms is not None:
            return {camera: round(ms * 1e6) for camera, ms in self.settings.latency_ms.items()}
        cameras = set(self.settings.camera_names)
        for log in reversed(list(self.logs.values())):
            if (
                log.purpose == "sync"
                and log.is_kept(self.study)
                and cameras <= set(log.latency_ns or ())
            ):
                return log.latency_ns
        if self.simulated_rig:
            return dict(self.simulated_rig.latency_ns)
        return {} if self.settings.sync == "latest" or len(cameras) == 1 else None

    @property
    def take_expired(self) -> bool:
        """Whether the active take has reached its stop time, and `stop_take` is due."""
        log = self.active_take
        return log is not None and self.master.read_time_ns() >= log.interval.stop_ns

    def save_log(self, log: TakeLog) -> TakeLog:
        """Write `log` to the study, update the latencies that nodes receive, and return `log`."""
        self.logs[log.name] = log.save_to_study(self.study)
        self.master.latency_ns = self.latency_ns or {}
        return log

    def get_alarms(self) -> list[Alarm]:
        """Return the current alarms of all nodes, without counting them towards the verdict."""
        log = self.active_take
        expect_subject = not log or log.purpose == "subject"
        alarms: list[Alarm] = []
        for node, heartbeat in self.master.get_heartbeats().items():
            alarms += find_alarms(node, heartbeat, self.settings, expect_subject=expect_subject)
            if self.master.get_malformed_count(node):
                text = "It sent malformed messages. Install the same polarrig version on every PC."
                alarms.append(Alarm(node, text, "warns"))
            if self.master.has_duplicate_node(node):
                text = "Two programs use its key. Close one, or give each PC its own key file."
                alarms.append(Alarm(node, text, "blocks"))
            cameras = self.settings.nodes[node].get_camera_names(node).values()
            if expect_subject and any(map(self._displacements.has_moved, cameras)):
                text = "It has moved since its calibration, or is covered. Calibrate it again."
                alarms.append(Alarm(node, text, "invalidates", tolerated_fraction=0))
            if self._is_take_unacknowledged(heartbeat):
                alarms.append(Alarm(node, "It has not acknowledged the take.", "warns"))
        return alarms

    def poll_alarms(self) -> list[Alarm]:
        """Return the current alarms, and count them towards the active take's verdict.

        Call this at a constant rate throughout a take.
        """
        log, now_ns = self.active_take, self.master.read_time_ns()
        purpose = (
            log.purpose if log and log.interval.start_ns <= now_ns < log.interval.stop_ns else None
        )
        self._displacements.add_snapshots(
            self.master.get_snapshots(), is_board_take=purpose == "board"
        )
        alarms = self.get_alarms()
        if purpose:
            self._poll_count += 1
            self._alarm_counts.update(alarm for alarm in alarms if alarm.level == "invalidates")
        return alarms

    def prepare_take(self, take: PlannedTake) -> None:
        """Make simulated sensors show the scene of `take`, which can take many seconds.

        Unlike the other methods, it may run while another thread polls the alarms.

        Raises:
            PolarrigError: If the nodes are not ready afterwards.
        """
        if self.simulated_rig:
            self.wait_until_ready(_SIMULATED_READY_TIMEOUT_S)
            self.simulated_rig.show_scene(take)
            self.wait_until_ready(_SIMULATED_READY_TIMEOUT_S)

    def start_take(self, take: PlannedTake, seconds: float | None = None) -> TakeLog:
        """Command the nodes to record `take`, starting after `START_DELAY_NS`.

        Args:
            take: The take to record. If its name exists, a number is appended.
            seconds: The duration if it is not stopped earlier. The default is `max_take_s`.

        Returns:
            The take's initial log.

        Raises:
            PolarrigError: If the arguments are invalid, or an alarm blocks the take.
        """
        validate_take(self.study, self.settings, take, seconds)
        self._require_ready()
        if take.purpose == "subject":
            self.study.add_subject(take.subject, SubjectSettings())
        name = self._find_unused_name(take.name)
        start_ns = self.master.read_time_ns() + START_DELAY_NS
        interval = RecordingInterval(
            id=f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(4)}",
            start_ns=start_ns,
            stop_ns=start_ns + round((seconds or self.settings.max_take_s) * 1e9),
        )
        log = TakeLog(
            name=name,
            planned_name=take.name,
            subject=take.subject,
            purpose=take.purpose,
            calibration=self.calibration,
            simulated=bool(self.simulated_rig),
            settings=self.settings,
            epoch_ns=self.master.epoch_ns,
            interval=interval,
            latency_ns=None if take.purpose == "sync" else self.latency_ns,
            actions=tuple((action, start_ns) for action in take.actions[:1]),
        )
        self._poll_count, self._alarm_counts = 0, Counter()
        # Save before broadcasting, so that no recording ever exists without its log.
        self.active_take = self.save_log(log)
        self.master.broadcast_interval(interval)
        logger.info("Started take %s as recording %s", name, interval.id)
        return log

    def begin_action(self, name: str) -> None:
        """Log that the action `name` starts now. This does nothing if no take is active."""
        if log := self.active_take:
            start_ns = log.interval.clamp_time_ns(self.master.read_time_ns())
            self._update_active_take(log.copy_with(actions=(*log.actions, (name, start_ns))))

    def stop_take(self) -> TakeLog:
        """Stop the active take, and evaluate it from the files on the nodes' disks.

        Returns:
            The take's log, with its statistics and verdict.

        Raises:
            PolarrigError: If no take is active.
        """
        if (log := self.active_take) is None:
            raise PolarrigError("No take is running. Start one first.")
        interval = log.interval.truncate_at(self.master.read_time_ns() + _STOP_DELAY_NS)
        self.master.broadcast_interval(interval)
        defects = log.defects or self._list_defects(log)
        log = self._update_active_take(log.copy_with(interval=interval, defects=defects))
        self.wait_until_flushed(
            _SIMULATED_FLUSH_TIMEOUT_S if self.simulated_rig else _FLUSH_TIMEOUT_S
        )
        statistics = compute_recording_statistics(
            self._fetch_stream_times(interval.id), log.offsets_ns, interval, log.settings
        )
        log = self.save_log(log.copy_with(statistics=statistics))
        if log.purpose == "board":
            self._displacements.save_backgrounds(get_background_directory(self.study, log.name))
            self._displacements = self._create_displacement_monitor()
        self.active_take = None
        logger.info("Stopped take %s", log.name)
        return log

    def wait_until_ready(self, timeout_s: float) -> None:
        """Wait until no alarm blocks a take, and then up to 3 s for the trigger's phase lock.

        Raises:
            PolarrigError: If an alarm still blocks a take after `timeout_s`.
        """
        _wait_until(lambda: not self._get_blocking_alarms(), timeout_s)
        self._require_ready()
        if not self.simulated_rig or self.simulated_rig.triggered:
            _wait_until(lambda: self.master.in_phase, _PHASE_LOCK_TIMEOUT_S)

    def wait_until_flushed(self, timeout_s: float) -> None:
        """Wait until each connected node has acknowledged the last interval and closed its file.

        A timeout is not an error.
        """

        def is_flushed() -> bool:
            return all(
                heartbeat.interval == self.master.interval and not heartbeat.writing
                for heartbeat in self.master.get_heartbeats().values()
                if heartbeat
            )

        _wait_until(is_flushed, timeout_s)

    def wait_for_nodes(self, timeout_s: float) -> None:
        """Wait until all nodes are connected. A timeout is not an error."""
        _wait_until(lambda: all(self.master.get_heartbeats().values()), timeout_s)

    def _create_displacement_monitor(self) -> DisplacementMonitor:
        logs = [log for log in self.logs.values() if log.statistics]
        return DisplacementMonitor(find_reference_directory(self.study, logs, self.calibration))

    def _is_take_unacknowledged(self, heartbeat: Heartbeat | None) -> bool:
        interval = self.active_take and self.active_take.interval
        if not heartbeat or not interval or self.master.read_time_ns() < interval.start_ns:
            return False
        return not heartbeat.interval or heartbeat.interval.id != interval.id

    def _get_blocking_alarms(self) -> list[Alarm]:
        return [alarm for alarm in self.get_alarms() if alarm.level == "blocks"]

    def _require_ready(self) -> None:
        if alarms := self._get_blocking_alarms():
            raise PolarrigError("\n  ".join(["The rig is not ready.", *map(str, alarms)]))

    def _find_unused_name(self, planned_name: str) -> str:
        retake_names = (f"{planned_name}-{number}" for number in itertools.count(2))
        return next(
            name
            for name in itertools.chain([planned_name], retake_names)
            if not self.study.is_take_name_used(name)
        )

    def _update_active_take(self, log: TakeLog) -> TakeLog:
        # Update the memory first: if the disk is full, the next save still includes the change.
        self.active_take = log
        return self.save_log(log)

    def _list_defects(self, log: TakeLog) -> tuple[str, ...]:
        defects = [
            str(alarm)
            for alarm, count in self._alarm_counts.items()
            if count > alarm.tolerated_fraction * self._poll_count
        ]
        if actions := list_remaining_actions(log):
            defects.append(f"Actions not started: {', '.join(actions)}.")
        return tuple(defects)

    def _fetch_stream_times(self, recording_id: str) -> StreamTimes:
        """Fetch the timestamps from all nodes that reply.

        The frames of any other node count as dropped until the take is collected.
        """
        request = StorageRequest(action="times", recording=recording_id)
        stream_times_ns: StreamTimes = {}
        for node, heartbeat in self.master.get_heartbeats().items():
            if not heartbeat:
                continue
            try:
                reply, _ = self.master.send_request(node, request)()
            except NodeError:
                logger.debug("Cannot fetch the timestamps from %s", node, exc_info=True)
            else:
                stream_times_ns |= reply.times_ns
        return stream_times_ns


def _wait_until(condition: Callable[[], bool], timeout_s: float) -> None:
    deadline_s = time.monotonic() + timeout_s
    while not condition() and time.monotonic() < deadline_s:
        time.sleep(_WAIT_POLL_INTERVAL_S)
