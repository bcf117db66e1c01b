"""`record --simulate`, from rendering the replay loop to a take in the study."""

import threading
import time

import numpy as np
import psutil
import pytest

from capture.storage.take_log import load_all_take_logs
from polarrig.study import Study
from polarrig_cli.rig import record
from simulation.live.loops import create_subject_replay
from simulation.live.replay import ALL_STREAMS


def stall_nodes(study_directory):
    """Suspend the study's node processes for nine frames, in the middle of the take."""
    children = psutil.Process().children()
    nodes = [child for child in children if str(study_directory) in " ".join(child.cmdline())]
    for delay_s, send_signal in ((0.7, psutil.Process.suspend), (0.3, psutil.Process.resume)):
        time.sleep(delay_s)
        for node in nodes:
            send_signal(node)


def test_rehearsal_survives_stalled_nodes_and_keeps_study_settings(tmp_path, run_cli):
    def handle_status(message):
        if message.startswith("Recording"):
            threading.Thread(target=stall_nodes, args=[tmp_path]).start()

    run_cli("init", tmp_path)
    replay = create_subject_replay(6, ALL_STREAMS.model_copy(update={"scale": 0.125}))
    log = record(tmp_path, "walk", 1, simulate=replay, on_status=handle_status)
    study = Study.open(tmp_path)
    take = study.take("walk")
    assert len(take) == pytest.approx(30, abs=1) and log.statistics.dropped == 0
    for camera in study.rig(take.info):
        view = take.views[camera.name]
        factor = 2 if camera.kind == "polarization" else 1
        assert view.images.read(0).shape[1::-1] == tuple(np.multiply(camera.size, factor))
        assert (view.infrared is not None) == (view.skeletons is not None) == (view.kind == "depth")
    assert study.settings.calibration is None and study.settings.capture.latency_ms is None
    assert load_all_take_logs(study) == [log] and not list(tmp_path.glob("rehearsal/**/*.mcap"))
    assert "nothing to collect" in run_cli("collect", tmp_path).output
