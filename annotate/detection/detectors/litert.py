"""Running TensorFlow Lite networks with the LiteRT interpreter, on one thread."""

import os
import struct
from pathlib import Path

from ai_edge_litert import schema_py_generated as tflite
from ai_edge_litert.interpreter import Interpreter

from polarrig.utils.arrays import FloatArray

_STDERR_DESCRIPTOR = 2
_OUTPUTS_FIELD, _OPERATORS_FIELD = 8, 10
"""The offsets of two fields in the FlatBuffers vtable of a `SubGraph`."""


class LiteRtNetwork:
    """A network with one image as its input. An instance must not be shared between threads.

    Args:
        model: The contents of a `.tflite` file.
        output_names: If given, only these output tensors are computed, in this order.
    """

    def __init__(self, model: bytes, output_names: tuple[str, ...] | None = None) -> None:
        self._interpreter = _create_interpreter(
            _prune_model(model, output_names) if output_names else model
        )
        self._input_index = self._interpreter.get_input_details()[0]["index"]
        self._output_indices = [
            output["index"] for output in self._interpreter.get_output_details()
        ]

    def __call__(self, image: FloatArray) -> list[FloatArray]:
        """Return the outputs for one image of shape (height, width, 3), without a batch axis."""
        self._interpreter.set_tensor(self._input_index, image[None])
        self._interpreter.invoke()
        return [self._interpreter.get_tensor(index)[0] for index in self._output_indices]


def _create_interpreter(model: bytes) -> Interpreter:
    # LiteRT reports its CPU delegate on the process's standard error, with no option to disable it.
    saved_stderr = os.dup(_STDERR_DESCRIPTOR)
    try:
        with Path(os.devnull).open("wb") as null_device:
            os.dup2(null_device.fileno(), _STDERR_DESCRIPTOR)
        interpreter = Interpreter(model_content=model, num_threads=1)
        interpreter.allocate_tensors()
        return interpreter
    finally:
        os.dup2(saved_stderr, _STDERR_DESCRIPTOR)
        os.close(saved_stderr)


def _prune_model(serialized_model: bytes, output_names: tuple[str, ...]) -> bytes:
    """Remove the operators that the named outputs do not depend on.

    The lists are shortened in place, because unpacking and packing the model takes a second.
    """
    model = bytearray(serialized_model)
    graph = tflite.Model.GetRootAs(model).Subgraphs(0)
    tensors = {graph.Tensors(int(i)).Name().decode(): i for i in graph.OutputsAsNumpy().tolist()}
    outputs = [tensors[name] for name in output_names]
    required_tensors, positions = set(outputs), list[int]()
    for operator in map(graph.Operators, reversed(range(graph.OperatorsLength()))):
        if required_tensors.intersection(operator.OutputsAsNumpy().tolist()):
            required_tensors.update(operator.InputsAsNumpy().tolist())
            positions.insert(0, operator._tab.Pos)
    # A vector is its length followed by its elements. A table is an offset from its own element.
    start = graph._tab.Vector(graph._tab.Offset(_OUTPUTS_FIELD))
    struct.pack_into(f"<{1 + len(outputs)}i", model, start - 4, len(outputs), *outputs)
    start = graph._tab.Vector(graph._tab.Offset(_OPERATORS_FIELD))
    offsets = [position - start - 4 * index for index, position in enumerate(positions)]
    struct.pack_into(f"<{1 + len(offsets)}i", model, start - 4, len(offsets), *offsets)
    return bytes(model)
