"""Recording with real node processes, checked against the sensors' true exposure times."""

import numpy as np
import pytest

from capture.master.collection import collect_take
from capture.master.plan import PlannedTake
from capture.master.workflows import open_session
from capture.network.connection import connect_to_master
from capture.network.keys import NodeCredentials, get_credentials_path
from capture.network.messages import Heartbeat
from capture.storage.take_log import load_take_statistics
from polarrig.errors import PolarrigError
from tests.capture.helpers import record_test_take, wait_until


def test_timestamps_are_accurate_and_polarization_is_in_phase_with_kinects(rig, tmp_path):
    with open_session(rig.copy_study(tmp_path)) as session:
        log = record_test_take(session, "Zoë: walk/1", 2)
        assert log.verdict == "keep"
        assert collect_take(session, log.name).statistics == log.statistics
    study = session.study
    take = study.take("Zoë: walk/1")
    assert set(take.views) == {"polar", "color1", "depth1", "color2", "depth2"}
    assert load_take_statistics(study, log.name).frames == len(take)
    assert len(take) + log.statistics.cameras["polar"].dropped == pytest.approx(60, abs=2)
    for camera, view in take.views.items():
        expected_ns = rig.nodes.compute_exposure_times_ns(camera, view.images) + log.epoch_ns
        assert np.median(np.abs(view.images.times_ns - expected_ns)) < 1e6
    # The two Kinects are 7 ms apart. A random phase would give a mean skew of 8.3 ms.
    assert log.statistics.skew_ms == pytest.approx(3.5, abs=2.5)
    assert take.views["depth1"].skeletons.read(0).shape == (1, 25, 4)


def test_latest_mode_records_one_frame_per_camera_per_tick(rig, tmp_path):
    with open_session(rig.copy_study(tmp_path, sync="latest", fps=15)) as session:
        session.wait_until_ready(60)
        log = collect_take(session, record_test_take(session, "latest", 1).name)
    take = session.study.take("latest")
    assert log.statistics.skew_ms is None and take.fps == pytest.approx(15, abs=1)
    assert set(take.times_ns) <= set(take.views["depth1"].images.times_ns)


def test_second_master_on_same_port_is_rejected(rig, tmp_path):
    with (
        open_session(rig.study),
        pytest.raises(PolarrigError, match="Close any other"),
        open_session(rig.copy_study(tmp_path)),
    ):
        pass


def test_duplicate_node_key_blocks_take(rig):
    credentials = NodeCredentials.load(get_credentials_path(rig.root, "kinect1"))
    with (
        open_session(rig.study) as session,
        connect_to_master(credentials) as duplicate,
        duplicate.receive_in_background(lambda _: None),
    ):

        def is_duplicate_detected():
            duplicate.send_message(Heartbeat())
            return session.master.has_duplicate_node("kinect1")

        wait_until(is_duplicate_detected)
        with pytest.raises(PolarrigError, match="Two programs"):
            session.start_take(PlannedTake("duplicate", "someone"))


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (("--take", "a", "--seconds", "0"), "more than 0"),
        (("--take", "a", "--seconds", "nan"), "more than 0"),
        (("--take", "a", "--seconds", "1e9"), "max_take_s"),
        (("--take", "", "--seconds", "1"), "expected 1 to 200"),
    ],
)
def test_invalid_take_is_rejected_before_waiting_for_nodes(
    tmp_path, run_cli, arguments, expected_message
):
    result = run_cli("record", tmp_path, "--simulate", *arguments, status=1)
    assert expected_message in result.output
