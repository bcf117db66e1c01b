"""A capture PC: real processes on Python 3.12 with only the libraries in requirements-node.txt."""

import os
import re
import subprocess
import sys
from configparser import ConfigParser
from contextlib import ExitStack, contextmanager

from capture.master.collection import collect_take
from capture.master.workflows import open_session
from capture.network.keys import get_credentials_path
from capture.sensors import SENSOR_DRIVERS
from capture.setup import init_study
from polarrig.study import Study
from simulation.live.nodes import LOOPBACK, find_free_port
from tests.capture.fakes import VENDOR_MODULE_DIRECTORY
from tests.capture.helpers import REPOSITORY_ROOT, record_test_take

FAKE_VENDOR_ENVIRONMENT = os.environ | {
    "PYTHONPATH": os.pathsep.join(map(str, [VENDOR_MODULE_DIRECTORY, REPOSITORY_ROOT]))
}


@contextmanager
def run_node_process(python, key_path, recording_directory):
    """Run `polarrig node` on the fake vendor modules, and assert that it exits cleanly."""
    command = [python, "-m", "polarrig_cli", "node", key_path, "--folder", recording_directory]
    process = subprocess.Popen(command, env=FAKE_VENDOR_ENVIRONMENT)
    try:
        yield
        process.terminate()
        assert process.wait(60) == 0
    finally:
        process.kill()
        process.wait()


def test_light_install_has_same_version_bounds_as_full_install():
    setup = ConfigParser()
    setup.read(REPOSITORY_ROOT / "setup.cfg")
    full_requirements = setup["options"]["install_requires"].splitlines()
    text = (REPOSITORY_ROOT / "requirements-node.txt").read_text()
    light_requirements = re.findall(r"^\w.*", text, re.MULTILINE)
    assert {line for line in light_requirements if "win32" not in line} <= set(full_requirements)


def test_node_environment_lacks_libraries_of_full_install(run_on_capture_pc):
    program = "import sys, importlib.util as u; print([*map(u.find_spec, sys.argv[1:])])"
    result = run_on_capture_pc("-c", program, "scipy", "tomlkit", "torch")
    assert result.stdout.strip() == "[None, None, None]"


def test_python_3_12_nodes_record_take_for_master_on_current_python(node_python, tmp_path):
    assert sys.version_info >= (3, 14)
    with Study.open_or_create(tmp_path / "study").editing() as settings:
        settings["capture"] = {
            "listen": LOOPBACK,
            "port": find_free_port(),
            "low_disk_gb": 0,
            "latency_ms": {"color1": 0, "depth1": 0},
            "nodes": {"polar": {"sensor": "polarization"}, "kinect1": {"sensor": "kinect"}},
        }
    study = init_study(tmp_path / "study", LOOPBACK)
    with ExitStack() as stack:
        for node in study.settings.capture.nodes:
            key_path = get_credentials_path(study.root, node)
            stack.enter_context(run_node_process(node_python, key_path, tmp_path / "recordings"))
        session = stack.enter_context(open_session(study))
        record_test_take(session, "take", 1)
        collect_take(session, "take", delete=True)

    views = study.take("take").views
    # The fake camera's serial number is the version of the interpreter that recorded the frames.
    assert views["polar"].images.sensor_details["serial"].startswith("3.12.")
    shapes = {camera: view.images.read(0).shape for camera, view in views.items()}
    assert shapes == {"polar": (12, 16), "color1": (1080, 1920, 3), "depth1": (424, 512)}
    assert all(len(view.images.times_ns) >= 3 for view in views.values())
    assert views["depth1"].skeletons.read(0).shape == (1, 25, 4)
    assert not list(tmp_path.glob("recordings/**/*.mcap"))


def test_doctor_measures_every_sensor_on_capture_pc(run_on_capture_pc, tmp_path):
    arguments = ("-m", "polarrig_cli", "doctor", "--capture-pc", "--folder", tmp_path)
    output = run_on_capture_pc(*arguments, environment=FAKE_VENDOR_ENVIRONMENT).stdout
    # Whether the rates are sufficient depends on the load of the machine that runs the tests.
    for driver in map(SENSOR_DRIVERS.get, ("kinect", "polarization")):
        rates = ", ".join(rf"{kind} at [1-9]\d* fps" for kind in driver.required_stream_kinds)
        assert re.search(rf"{driver.display_name} .*{rates}", output), output


def test_doctor_names_missing_vendor_libraries_on_capture_pc(run_on_capture_pc, tmp_path):
    arguments = ("-m", "polarrig_cli", "doctor", "--capture-pc", "--folder", tmp_path / "takes")
    result = run_on_capture_pc(*arguments)
    assert result.returncode == 1
    assert re.search(r"ok +Encrypted network", result.stdout)
    assert re.search(r"FAILED +Kinect V2 .*requirements-node", result.stdout)
    assert re.search(r"FAILED +Polarization camera .*Spinnaker", result.stdout)
    assert re.search(r"FAILED +GenICam camera +Not checked.*--network", result.stdout)
    assert re.search(r"FAILED +Basler camera .*\[basler\]", result.stdout)
    assert re.search(r"FAILED +RealSense .*\[realsense\]", result.stdout)
    assert re.search(r"FAILED +Orbbec Femto +Orbbec cameras found: none", result.stdout)
    assert re.search(r"FAILED +Azure Kinect .*\[azure-kinect\]", result.stdout)
    assert f"{tmp_path} writes at" in result.stdout


def test_other_commands_ask_for_full_install(run_on_capture_pc, tmp_path):
    result = run_on_capture_pc("-m", "polarrig_cli", "init", tmp_path)
    assert "needs the full install" in result.stderr


def test_doctor_runs_when_opencv_cannot_be_imported(run_on_capture_pc):
    program = "import sys; sys.modules['cv2'] = None; from polarrig_cli.main import main; main()"
    assert re.match(r"FAILED +Libraries .*cv2", run_on_capture_pc("-c", program, "doctor").stdout)
