"""Tests of the restricted unpickler and the portable pickler."""

import os
import pickle
import pickletools

import numpy as np
import pytest

from polarrig.errors import PolarrigError
from polarrig.io.pickles import encode_pickle, load_pickle

SAMPLE_VALUE = {"a": np.arange(6.0).reshape(2, 3).T, "b": [np.zeros((0, 2), np.int16), 3, "é"]}


@pytest.fixture
def load_bytes(tmp_path):
    def write_and_load(data, **options):
        (tmp_path / "file.pkl").write_bytes(data)
        return load_pickle(tmp_path / "file.pkl", **options)

    return write_and_load


@pytest.mark.parametrize("protocol", range(6))
def test_arrays_load_in_every_protocol(load_bytes, protocol):
    transposed = np.arange(24.0).reshape(2, 3, 4).transpose(1, 2, 0)
    value = SAMPLE_VALUE | {"scalar": np.float32(1.5), "set": {1}, "transposed": transposed}
    np.testing.assert_equal(load_bytes(pickle.dumps(value, protocol)), value)


def test_python_2_and_numpy_1_files_load(load_bytes):
    data = (
        b"cnumpy.core.multiarray\n_reconstruct\n(cnumpy\nndarray\n(I0\ntS'b'\ntR"
        b"(I1\n(I2\ntcnumpy\ndtype\n(S'u1'\nI0\nI1\ntR(I3\nS'|'\nNNNI-1\nI-1\nI0\ntb"
        b"I00\nS'\\xff\\x01'\ntb."
    )
    assert load_bytes(data).tolist() == [255, 1]


def test_disallowed_global_is_rejected_without_being_called(load_bytes, tmp_path):
    class ExecutableOnLoad:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    with pytest.raises(PolarrigError, match="would run code"):
        load_bytes(pickle.dumps([SAMPLE_VALUE, ExecutableOnLoad()]))
    assert not (tmp_path / "ran").exists()


def test_substitute_receives_the_state_of_an_uninstalled_class(load_bytes):
    class Substitute:
        pass

    data = b"\x80\x02cabsent.module\nThing\n)\x81}X\x01\x00\x00\x00xK\x07sb."
    assert load_bytes(data, substitutes={("absent.module", "Thing"): Substitute}).x == 7


@pytest.mark.parametrize("data", [b"", b"hello\n", pickle.dumps(SAMPLE_VALUE)[:-20]])
def test_damaged_files_are_rejected(load_bytes, data):
    with pytest.raises(PolarrigError, match="is not a pickle, or is damaged"):
        load_bytes(data)


def test_encoded_pickles_reference_no_private_numpy_module(load_bytes):
    data = encode_pickle(SAMPLE_VALUE)
    strings = {argument for _, argument, _ in pickletools.genops(data) if isinstance(argument, str)}
    assert {string for string in strings if "numpy" in string} == {"numpy"}
    np.testing.assert_equal(pickle.loads(data), SAMPLE_VALUE)
    np.testing.assert_equal(load_bytes(data), SAMPLE_VALUE)
