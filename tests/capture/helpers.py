"""Steps and assertions that the tests on the running rig share."""

import time
from pathlib import Path

import numpy as np

from capture.master.collection import collect_take
from capture.master.plan import PlannedTake
from capture.master.workflows import record_take
from polarrig.recording import open_recorded_streams
from polarrig.take import RecordedSource

REPOSITORY_ROOT = Path(__file__).parents[2]
MILLISECOND_NS = 10**6
SECOND_NS = 10**9
EPOCH_NS = 1_800_000_000 * SECOND_NS
"""A realistic Unix time, which float64 cannot represent to the nanosecond."""


def wait_until(condition, timeout_s=60):
    """Poll `condition` until its result is truthy, and return that result."""
    deadline_s = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline_s, f"timed out after {timeout_s} s"
        time.sleep(0.02)
    return result


def record_test_take(session, name, seconds, purpose="subject"):
    return record_take(session, PlannedTake(name, "someone", purpose), seconds, ready_timeout_s=60)


def wait_for_frames_after(rig, log, time_ns, timeout_s=60):
    """Wait until every stream of every node has a frame on disk that is later than `time_ns`."""

    def read_newest_time_ns(node):
        cameras = open_recorded_streams(rig.get_recording_directory(node, log), RecordedSource())
        streams = [stream for streams in cameras.values() for stream in streams.values()]
        return min((stream.times_ns[-1] for stream in streams), default=0)

    nodes = rig.nodes.processes
    wait_until(lambda: all(read_newest_time_ns(node) > time_ns for node in nodes), timeout_s)


def start_test_take(rig, session, name):
    """Start a take, and return its log once the nodes have written more than a second of it."""
    log = session.start_take(PlannedTake(name, "someone"))
    wait_for_frames_after(rig, log, log.interval.start_ns + 1.2 * SECOND_NS)
    return log


def collect_frame_times_ns(session, log):
    """Collect the take, check that every image decodes, and return the timestamps by camera."""
    collect_take(session, log.name)
    views = session.study.take(log.name).views
    for view in views.values():
        for index in range(len(view.images.times_ns)):
            view.images.read(index)
    return {camera: view.images.times_ns for camera, view in views.items()}


def assert_no_gap(times_ns, start_ns, stop_ns):
    interior_ns = times_ns[(times_ns > start_ns) & (times_ns < stop_ns)]
    assert np.diff([start_ns, *interior_ns, stop_ns]).max() < SECOND_NS


def assert_take_has_no_gap(session, log):
    for times_ns in collect_frame_times_ns(session, log).values():
        assert_no_gap(times_ns, log.interval.start_ns, log.interval.stop_ns)
