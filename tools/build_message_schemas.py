"""Build polarrig/data/*.binpb, the protobuf schemas that recordings embed.

Usage:
    uv run --with foxglove-schemas-protobuf python -m tools.build_message_schemas
"""

from importlib import import_module
from pathlib import Path
from typing import Any

from polarrig.io.foxglove import CHECKSUM_FIELD, EXPOSURE_FIELD, SAMPLE_SCHEMA, SIZE_FIELD

_OUTPUT_DIRECTORY = Path(__file__).parents[1] / "polarrig/data"
_FOXGLOVE_MESSAGES = ("CameraCalibration", "CompressedImage", "FrameTransform", "SceneUpdate")

descriptors: Any = import_module("google.protobuf.descriptor_pb2")


def collect_files(file: Any) -> dict[str, Any]:
    """Return a `FileDescriptor` and its dependencies by name, each after its own dependencies."""
    files = {}
    for dependency in file.dependencies:
        files |= collect_files(dependency)
    return files | {file.name: descriptors.FileDescriptorProto.FromString(file.serialized_pb)}


def derive_sample_file(compressed_image_file: Any) -> Any:
    """Return the schema of lossless samples: a `CompressedImage` with its trailer declared."""
    file = descriptors.FileDescriptorProto(
        name=f"{SAMPLE_SCHEMA.replace('.', '/')}.proto",
        syntax="proto3",
        dependency=compressed_image_file.dependency,
    )
    file.package, name = SAMPLE_SCHEMA.split(".")
    message = file.message_type.add(name=name, field=compressed_image_file.message_type[0].field)
    for field_name, number, field_type in (
        ("exposure_ns", EXPOSURE_FIELD, "TYPE_SFIXED64"),
        ("data_size", SIZE_FIELD, "TYPE_FIXED32"),
        ("crc32", CHECKSUM_FIELD, "TYPE_FIXED32"),
    ):
        message.field.add(name=field_name, number=number, type=field_type, label="LABEL_OPTIONAL")
    return file


def write_schemas() -> None:
    """Write one `FileDescriptorSet` per message type."""
    schemas = {}
    for name in _FOXGLOVE_MESSAGES:
        module = import_module(f"foxglove_schemas_protobuf.{name}_pb2")
        schemas[f"foxglove.{name}"] = list(collect_files(module.DESCRIPTOR).values())
    *dependencies, image_file = schemas["foxglove.CompressedImage"]
    schemas[SAMPLE_SCHEMA] = [*dependencies, derive_sample_file(image_file)]
    _OUTPUT_DIRECTORY.mkdir(exist_ok=True)
    for name, files in schemas.items():
        data = descriptors.FileDescriptorSet(file=files).SerializeToString()
        (_OUTPUT_DIRECTORY / f"{name}.binpb").write_bytes(data)


if __name__ == "__main__":
    write_schemas()
