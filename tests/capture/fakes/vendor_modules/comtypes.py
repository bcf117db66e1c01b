"""A fake `comtypes`, which rejects the version that pykinect2 requires, as every release does."""


def _check_version(_version):
    raise ImportError("Wrong version")
