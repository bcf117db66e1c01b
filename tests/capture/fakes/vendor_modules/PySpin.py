"""A fake `PySpin` with one real-time camera, whose serial number is the Python version."""

import platform
import sys

from tests.capture.fakes.spinnaker import FakeFlirDevice, FakePySpin

sys.modules[__name__] = FakePySpin(FakeFlirDevice(platform.python_version(), real_time=True))
