"""A fake `PyKinectV2` with both bugs of the released file: a 32-bit assertion, a version check."""

import ctypes

from comtypes import _check_version
from fake_kinect_sdk import *  # noqa: F403

assert ctypes.sizeof(ctypes.c_void_p) == 4
_check_version("")
