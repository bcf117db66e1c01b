"""The contents of the fake `PyKinectV2`: a Kinect that exposes 30 frames a second."""

import sys
import threading

from tests.capture.fakes.kinect import FakeKinectSdk

_sdk = FakeKinectSdk()
threading.Thread(target=_sdk.expose_in_real_time, daemon=True).start()
sys.modules[__name__] = _sdk.module
