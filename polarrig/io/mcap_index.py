"""Locating the samples in a recording's MCAP file, whether it is complete or was cut off.

MCAP's own index has a record per chunk, which is slow to parse for a long take. A complete file
therefore also has a compact index as an attachment. A truncated file is indexed by scanning its
record headers.
"""

import errno
import io
import logging
import struct
import zlib
from pathlib import Path
from typing import BinaryIO

import numpy as np
from mcap.data_stream import ReadDataStream
from mcap.exceptions import McapError
from mcap.opcode import Opcode
from mcap.records import Attachment, AttachmentIndex, Channel, SummaryOffset
from mcap.writer import MCAP0_MAGIC

from polarrig.utils.arrays import IntArray

logger = logging.getLogger(__name__)

MESSAGE_HEADER = struct.Struct("<HIqq")
"""MCAP's channel, sequence, log time (on the rig clock) and publish time (on the sensor clock)."""
INDEX_DTYPE = np.dtype([("channel", "<u2"), ("time_ns", "<i8"), ("offset", "<i8"), ("size", "<u4")])
"""One row per message. `offset` and `size` locate its data in the file."""

RECORD_HEADER = struct.Struct("<BQ")
"""The opcode and length that precede every MCAP record."""
CHUNK_HEADER = struct.Struct("<qqQIIQ")
"""An uncompressed chunk's time range, size, CRC-32, empty compression name and stored size."""
_FILE_FOOTER = struct.Struct("<QQI8s")
"""The end of a complete MCAP file: two summary offsets, the summary's CRC-32, and the magic."""
_CORRUPTION_ERRORS = (McapError, struct.error, ValueError, MemoryError, OverflowError)
"""The exceptions that the MCAP library raises on corrupt data."""


def has_footer(path: Path) -> bool:
    """Return whether an MCAP file ends as it does after its writer was closed."""
    with path.open("rb") as file:
        if file.seek(0, io.SEEK_END) < len(MCAP0_MAGIC) + _FILE_FOOTER.size:
            return False
        file.seek(-len(MCAP0_MAGIC), io.SEEK_END)
        return file.read() == MCAP0_MAGIC


def read_index(file: BinaryIO) -> tuple[list[Channel], IntArray]:
    """Return the channels and the stored index, or rebuild them if the index is invalid."""
    try:
        return _read_stored_index(file)
    except (*_CORRUPTION_ERRORS, zlib.error, LookupError, OSError) as error:
        # EINVAL is a seek to a corrupt offset. Any other `OSError` is not caused by the contents.
        if isinstance(error, OSError) and error.errno != errno.EINVAL:
            raise
        logger.debug("%s has no valid index; scanning its records", file.name, exc_info=True)
        return _scan_records(file)


def _read_stored_index(file: BinaryIO) -> tuple[list[Channel], IntArray]:
    """Read the channels and the index from the end of a complete file."""
    footer_start = file.seek(-_FILE_FOOTER.size, io.SEEK_END) - RECORD_HEADER.size
    summary_start, offsets_start, summary_crc, magic = _FILE_FOOTER.unpack(file.read())
    file.seek(summary_start)
    # The summary's 4-byte CRC covers everything up to itself.
    if magic != MCAP0_MAGIC or zlib.crc32(file.read()[: -4 - len(magic)]) != summary_crc:
        raise ValueError("The file is truncated, or its summary is damaged.")
    offsets = map(
        SummaryOffset.read, _read_records(file, offsets_start, footer_start - offsets_start)
    )
    groups = {group.group_opcode: (group.group_start, group.group_length) for group in offsets}
    channels = list(map(Channel.read, _read_records(file, *groups[Opcode.CHANNEL])))
    location = AttachmentIndex.read(_read_records(file, *groups[Opcode.ATTACHMENT_INDEX])[0])
    attachment = Attachment.read(_read_records(file, location.offset, location.length)[0])
    return channels, np.frombuffer(zlib.decompress(attachment.data), INDEX_DTYPE)


def _read_records(file: BinaryIO, start: int, length: int) -> list[ReadDataStream]:
    """Return the contents of each record in a range of bytes."""
    file.seek(start)
    data, records = io.BytesIO(file.read(length)), []
    while header := data.read(RECORD_HEADER.size):
        records.append(ReadDataStream(io.BytesIO(data.read(RECORD_HEADER.unpack(header)[1]))))
    return records


def _scan_records(file: BinaryIO) -> tuple[list[Channel], IntArray]:
    """Rebuild the channels and the index from the headers, up to the first incomplete record."""
    channels, entries = [], []
    file_size, end = file.seek(0, io.SEEK_END), len(MCAP0_MAGIC)
    try:
        while True:
            file.seek(end)
            opcode, length = RECORD_HEADER.unpack(file.read(RECORD_HEADER.size))
            start = end + RECORD_HEADER.size
            end = start + length
            # A power failure can leave zeros in place of the last records. 0 is not an opcode.
            if end > file_size or opcode in (0, Opcode.DATA_END):
                break
            if opcode == Opcode.CHUNK:
                end = start + CHUNK_HEADER.size  # Continue with the records inside it.
            elif opcode == Opcode.CHANNEL:
                channels.append(Channel.read(ReadDataStream(io.BytesIO(file.read(length)))))
            elif opcode == Opcode.MESSAGE:
                header_size = MESSAGE_HEADER.size
                channel_id, _, time_ns, _ = MESSAGE_HEADER.unpack(file.read(header_size))
                entries.append((channel_id, time_ns, start + header_size, length - header_size))
    except _CORRUPTION_ERRORS:
        logger.debug("The record scan stopped after %d samples", len(entries), exc_info=True)
    return channels, np.array(entries, INDEX_DTYPE)
