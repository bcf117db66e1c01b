"""The run that ships with polarrig, whose weights are half-precision safetensors."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
from torch import Tensor

from polarrig.errors import PolarrigError
from polarrig.utils.files import write_atomically

PRETRAINED_NAME = "pretrained"
"""Selects the bundled run wherever a run's directory is expected."""
PRETRAINED_DIRECTORY = Path(__file__).with_name("data")
WEIGHTS_SUFFIX = ".safetensors"


def write_weights(path: Path, checkpoint: Mapping[str, Any]) -> None:
    """Write the weights and the header of a `checkpoint` as safetensors, with a checksum.

    Kernels and matrices are stored in half precision. Biases and statistics keep their precision.
    """
    weights = {
        name: (tensor.half() if tensor.ndim > 1 else tensor).contiguous()
        for name, tensor in checkpoint["weights"].items()
    }
    header = {key: checkpoint[key] for key in ("version", "body_model_digests")}
    metadata = {"header": json.dumps(header), "sha256": _compute_weights_checksum(weights)}
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(safetensors.torch.save(weights, metadata))


def read_weights(path: Path) -> dict[str, Any]:
    """Read a file of `write_weights` as a checkpoint.

    Raises:
        PolarrigError: If the file is unreadable, or its weights fail their checksum.
    """
    remedy = "Reinstall polarrig, or copy the run again."
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata, names = file.metadata() or {}, file.keys()
            weights = {name: file.get_tensor(name) for name in names}
        header = json.loads(metadata["header"])
    except (safetensors.SafetensorError, OSError, KeyError, ValueError) as error:
        raise PolarrigError(
            f"{path} is corrupt or is not a polarrig checkpoint. {remedy}"
        ) from error
    if _compute_weights_checksum(weights) != metadata.get("sha256"):
        raise PolarrigError(f"{path} is corrupt: its weights fail their checksum. {remedy}")
    return {**header, "weights": weights}


def _compute_weights_checksum(weights: Mapping[str, Tensor]) -> str:
    digest = hashlib.sha256()
    for name in sorted(weights):
        digest.update(name.encode() + weights[name].numpy().tobytes())
    return digest.hexdigest()
