"""An MCAP writer that puts each message in an uncompressed chunk of its own.

The library's writer keeps several Python objects per chunk until it finishes, which is hundreds of
megabytes for a long take. This one derives MCAP's chunk index from 22 bytes per message.
"""

import struct
import zlib
from collections.abc import Iterable
from typing import BinaryIO

import numpy as np
from mcap import records
from mcap.data_stream import RecordBuilder
from mcap.opcode import Opcode
from mcap.writer import MCAP0_MAGIC

from polarrig.io.mcap_index import CHUNK_HEADER, INDEX_DTYPE, MESSAGE_HEADER, RECORD_HEADER
from polarrig.utils.arrays import IntArray

_MESSAGE_PREFIX_BYTES = RECORD_HEADER.size + MESSAGE_HEADER.size
_CHUNK_PREFIX_BYTES = RECORD_HEADER.size + CHUNK_HEADER.size + _MESSAGE_PREFIX_BYTES
"""From the start of a chunk to the data of its message."""
_MESSAGE_INDEX = struct.Struct("<HIqQ")
"""The channel, the byte count of the one entry, its log time, and its offset in the chunk."""
_MESSAGE_INDEX_ENTRY_BYTES = 16
_CHANNEL_OFFSET_ENTRY_BYTES = 10
_CHUNK_INDEX_DTYPE = np.dtype(
    [
        ("opcode", "u1"),
        ("length", "<u8"),
        ("time_range_ns", "<i8", 2),
        ("chunk_offset", "<u8"),
        ("chunk_length", "<u8"),
        ("channel_offsets_length", "<u4"),
        ("channel", "<u2"),
        ("message_index_offset", "<u8"),
        ("message_index_length", "<u8"),
        ("compression_length", "<u4"),
        ("stored_and_uncompressed_size", "<u8", 2),
    ]
)
_FOOTER_OFFSETS = struct.Struct("<QQ")
_CRC = struct.Struct("<I")


class McapWriter:
    """Writes protobuf messages to `file`. It is not thread-safe, and does not close the file."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._schemas: dict[str, records.Schema] = {}
        self._index_bytes = bytearray()
        self.channels: dict[str, records.Channel] = {}
        """By topic."""
        file.write(MCAP0_MAGIC + _serialize_records([records.Header("", "polarrig")]))

    def add_channel(
        self, topic: str, schema_name: str, schema_data: bytes, metadata: dict[str, str]
    ) -> None:
        """Declare `topic`, and its schema unless an earlier channel has it."""
        if schema_name not in self._schemas:
            schema = self._schemas[schema_name] = records.Schema(
                id=len(self._schemas) + 1, name=schema_name, encoding="protobuf", data=schema_data
            )
            self._file.write(_serialize_records([schema]))
        channel = self.channels[topic] = records.Channel(
            id=len(self.channels) + 1,
            topic=topic,
            message_encoding="protobuf",
            metadata=metadata,
            schema_id=self._schemas[schema_name].id,
        )
        self._file.write(_serialize_records([channel]))

    def write_message(
        self, topic: str, time_ns: int, data: bytes, publish_time_ns: int = 0, sequence: int = 0
    ) -> None:
        """Append a message and flush the file. A negative time is stored in two's complement."""
        channel_id, size = self.channels[topic].id, _MESSAGE_PREFIX_BYTES + len(data)
        header = RECORD_HEADER.pack(Opcode.MESSAGE, size - RECORD_HEADER.size)
        header += MESSAGE_HEADER.pack(channel_id, sequence % 2**32, time_ns, publish_time_ns)
        checksum = zlib.crc32(data, zlib.crc32(header))
        self._file.write(RECORD_HEADER.pack(Opcode.CHUNK, CHUNK_HEADER.size + size))
        self._file.write(CHUNK_HEADER.pack(time_ns, time_ns, size, checksum, 0, size) + header)
        entry = channel_id, time_ns, self._file.tell(), len(data)
        self._file.write(data)
        self._file.write(RECORD_HEADER.pack(Opcode.MESSAGE_INDEX, _MESSAGE_INDEX.size))
        self._file.write(_MESSAGE_INDEX.pack(channel_id, _MESSAGE_INDEX_ENTRY_BYTES, time_ns, 0))
        self._file.flush()
        self._index_bytes += np.array(entry, INDEX_DTYPE).tobytes()

    def finish(self) -> None:
        """Write the compact index and MCAP's summary, and flush the file."""
        index = np.frombuffer(bytes(self._index_bytes), INDEX_DTYPE)
        attachment_index = self._write_index_attachment()
        self._file.write(_serialize_records([records.DataEnd(0)]))
        groups = {
            Opcode.SCHEMA: _serialize_records(self._schemas.values()),
            Opcode.CHANNEL: _serialize_records(self.channels.values()),
            Opcode.STATISTICS: _serialize_records([self._compute_statistics(index)]),
            Opcode.CHUNK_INDEX: _serialize_chunk_indices(index),
            Opcode.ATTACHMENT_INDEX: _serialize_records([attachment_index]),
        }
        summary_start, summary, offsets = self._file.tell(), bytearray(), []
        for opcode, data in groups.items():
            offsets.append(records.SummaryOffset(opcode, summary_start + len(summary), len(data)))
            summary += data
        footer = RECORD_HEADER.pack(Opcode.FOOTER, _FOOTER_OFFSETS.size + _CRC.size)
        footer += _FOOTER_OFFSETS.pack(summary_start, summary_start + len(summary))
        summary += _serialize_records(offsets) + footer
        self._file.write(summary)
        self._file.write(_CRC.pack(zlib.crc32(summary)) + MCAP0_MAGIC)
        self._file.flush()

    def _write_index_attachment(self) -> records.AttachmentIndex:
        data = zlib.compress(self._index_bytes, 1)  # zlib is used for its checksum.
        name, media_type, offset = "index", "application/zlib", self._file.tell()
        attachment = records.Attachment(0, 0, name, media_type, data)
        length = self._file.write(_serialize_records([attachment]))
        return records.AttachmentIndex(offset, length, 0, 0, len(data), name, media_type)

    def _compute_statistics(self, index: IntArray) -> records.Statistics:
        times_ns = index["time_ns"].astype(np.uint64) if len(index) else np.zeros(1, np.uint64)
        channel_ids, counts = np.unique(index["channel"], return_counts=True)
        return records.Statistics(
            attachment_count=1,
            channel_count=len(self.channels),
            channel_message_counts=dict(zip(channel_ids.tolist(), counts.tolist(), strict=True)),
            chunk_count=len(index),
            message_count=len(index),
            message_start_time=int(times_ns.min()),
            message_end_time=int(times_ns.max()),
            metadata_count=0,
            schema_count=len(self._schemas),
        )


def _serialize_records(items: Iterable[records.McapRecord]) -> bytes:
    builder = RecordBuilder()
    for record in items:
        record.write(builder)
    return bytes(builder.end())


def _serialize_chunk_indices(index: IntArray) -> bytes:
    """Return the ChunkIndex record of each row of `index`, which has the dtype `INDEX_DTYPE`."""
    rows = np.zeros(len(index), _CHUNK_INDEX_DTYPE)
    rows["opcode"], rows["length"] = Opcode.CHUNK_INDEX, rows.itemsize - RECORD_HEADER.size
    rows["time_range_ns"] = index["time_ns"][:, None]
    rows["chunk_offset"] = index["offset"] - _CHUNK_PREFIX_BYTES
    rows["chunk_length"] = index["size"] + _CHUNK_PREFIX_BYTES
    rows["channel_offsets_length"], rows["channel"] = _CHANNEL_OFFSET_ENTRY_BYTES, index["channel"]
    rows["message_index_offset"] = index["offset"] + index["size"]
    rows["message_index_length"] = RECORD_HEADER.size + _MESSAGE_INDEX.size
    rows["stored_and_uncompressed_size"] = index["size"][:, None] + _MESSAGE_PREFIX_BYTES
    return rows.tobytes()
