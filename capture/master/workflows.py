"""Opening a capture session, and recording a take in it without the console."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress

from capture.master.health import Alarm
from capture.master.plan import PlannedTake, validate_take
from capture.master.session import CaptureSession, SimulatedRigConfig
from capture.network.keys import MasterKeys
from capture.storage.take_log import TakeLog
from polarrig.study import Study
from polarrig.utils.locks import acquire_lock

logger = logging.getLogger(__name__)

_RECONNECT_TIMEOUT_S = 5.0
_ALARM_POLL_INTERVAL_S = 0.05


def lock_rig(study: Study) -> AbstractContextManager[None]:
    """Return the reentrant lock that allows only one master for `study`.

    A second master would treat the first one's active take as left behind by a crash.
    """
    message = "Another `polarrig record` or `collect` is using this study. Close it first."
    return acquire_lock(study.root / ".rig.lock", message, reentrant=True)


@contextmanager
def open_session(
    study: Study, simulated_rig: SimulatedRigConfig | None = None
) -> Iterator[CaptureSession]:
    """Act as the rig's master. On exit, also by Ctrl-C, an active take is stopped cleanly.

    Args:
        study: The study to record into.
        simulated_rig: The configuration of simulated nodes, or None for the study's real ones.

    Raises:
        PolarrigError: If another master uses the study or the port, or a node has no key.
    """
    with lock_rig(study):
        session = CaptureSession(study, simulated_rig)
        key_directory = simulated_rig.key_directory if simulated_rig else study.root
        keys = MasterKeys.from_directory(key_directory, session.settings.nodes)
        with session.master.serve_nodes(keys):
            if session.active_take:
                logger.info("Resuming take %s of a previous master", session.active_take.name)
                session.wait_for_nodes(_RECONNECT_TIMEOUT_S)
            try:
                yield session
            finally:
                if session.active_take:
                    session.stop_take()


def record_take(
    session: CaptureSession,
    take: PlannedTake,
    seconds: float | None,
    on_status: Callable[[str], None] = lambda _: None,
    ready_timeout_s: float = 30.0,
) -> TakeLog:
    """Record one take without the console, until its duration has elapsed or Ctrl-C.

    Args:
        session: An open session. A take that a previous master left active is stopped first.
        take: The take to record.
        seconds: The duration, or None for `max_take_s`.
        on_status: Called with each progress message, and once with each alarm.
        ready_timeout_s: How long to wait for the nodes.

    Returns:
        The take's log, with its statistics and verdict. The files are still on the nodes.

    Raises:
        PolarrigError: If the arguments are invalid, or the rig is not ready in time.
    """
    validate_take(session.study, session.settings, take, seconds)
    if session.active_take:
        on_status(f"Stopped the take that was left running. {session.stop_take().report()}")
    on_status("Waiting for the nodes.")
    session.prepare_take(take)
    session.wait_until_ready(ready_timeout_s)
    log = session.start_take(take, seconds)
    reported_alarms: set[Alarm] = set()
    with suppress(KeyboardInterrupt):
        on_status(f"Recording {log.name}. Ctrl-C stops it.")
        while not session.take_expired:
            for alarm in session.poll_alarms():
                if alarm not in reported_alarms:
                    on_status(str(alarm))
                    reported_alarms.add(alarm)
            time.sleep(_ALARM_POLL_INTERVAL_S)
    return session.stop_take()
