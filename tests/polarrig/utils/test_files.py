"""Tests of the file-system helpers."""

import errno

import pytest

from polarrig.utils.files import write_atomically


def test_failed_atomic_write_names_the_target_and_preserves_its_contents(tmp_path):
    (path := tmp_path / "study.toml").write_text("original")
    with pytest.raises(OSError, match=r"study\.toml"), write_atomically(path) as temporary_path:
        temporary_path.write_text("partial")
        raise OSError(errno.ENOSPC, "No space left on device")
    assert [file.read_text() for file in tmp_path.iterdir()] == ["original"]
