"""Check the compressed data of JPEG files without decoding it.

A decoder notices corruption only as an invalid Huffman code, or as a scan that does not end with
its last block. Both tests need just the length of each symbol, so one table lookup can skip
several symbols.
"""

import struct
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Self

import numpy as np
import simplejpeg
from numba import njit, uint64

from polarrig.io.jpeg import EXIF_SIGNATURE, JPEG_SIGNATURE, decode_checked_jpeg, is_plausible_jpeg
from polarrig.utils.arrays import IntArray

_FRAME_MARKER, _HUFFMAN_MARKER, _QUANTIZATION_MARKER, _SCAN_MARKER = 0xC0, 0xC4, 0xDB, 0xDA
_IGNORED_MARKERS = (0xE0, 0xFE)
"""The JFIF segment and comments. Other segments can change how the image is decoded."""
_END_OF_IMAGE = b"\xff\xd9"
_BLOCK_LENGTH = 64
_MAX_CODE_BITS, _LOOKUP_BITS = 16, 13
_LOOKUPS_PER_WORD = 2
# A table entry describes consecutive symbols: the bits that they occupy, whether the last one ends
# the block, and the coefficients that they cover. `_NO_SYMBOL` overflows any block.
_BIT_COUNT_MASK, _END_OF_BLOCK, _COEFFICIENT_SHIFT = 63, 128, 8
_NO_SYMBOL = 255 << _COEFFICIENT_SHIFT


def find_regular_jpegs(files: Sequence[bytes], size: tuple[int, int]) -> list[bool]:
    """Return whether each file is an intact, not blank JPEG image of `size`, as (width, height).

    For several baseline files this takes a seventh of the time of decoding, and for others half.
    False means that only decoding can decide.
    """
    return [
        (is_intact and is_plausible_jpeg(data)) or _has_regular_thumbnail(data, size)
        for data, is_intact in zip(files, find_intact_baseline_jpegs(files, size), strict=True)
    ]


def find_intact_baseline_jpegs(files: Sequence[bytes], size: tuple[int, int]) -> list[bool]:
    """Return True for each plain baseline JPEG file of `size`, all of whose symbols are valid.

    False means that a decoder must decide, as for a progressive file or one with restart markers.
    """
    is_intact = [False] * len(files)
    scans_by_layout: dict[_ScanLayout, dict[int, IntArray]] = {}
    for index, data in enumerate(files):
        with suppress(ValueError, LookupError, struct.error):
            scan_start = _read_segments(data)[1]
            layout = _ScanLayout.from_header(data[:scan_start], size)
            if data.endswith(_END_OF_IMAGE):
                scan = np.frombuffer(data, np.uint8)[scan_start : -len(_END_OF_IMAGE)]
                scans_by_layout.setdefault(layout, {})[index] = scan
    for layout, scans in scans_by_layout.items():
        for index, is_valid in zip(scans, _check_scans(layout, scans.values()), strict=True):
            is_intact[index] = is_valid
    return is_intact


def _has_regular_thumbnail(data: bytes, size: tuple[int, int]) -> bool:
    try:
        thumbnail = decode_checked_jpeg(data, reduction=8)
    except ValueError:
        return False
    if thumbnail is None or not thumbnail.any() or EXIF_SIGNATURE in data:
        return False
    return simplejpeg.decode_jpeg_header(data)[1::-1] == size


def _check_scans(layout: "_ScanLayout", scans: Collection[IntArray]) -> list[bool]:
    """Return whether each scan consists of exactly the layout's blocks."""
    # The buffer is filled backwards, which makes each of these overlapping words big-endian.
    buffer, byte_bounds = np.zeros(sum(map(len, scans)) + 8, np.uint8), [0]
    words = np.ndarray(len(buffer) - 7, "<u8", buffer, strides=1)[::-1]
    for scan in scans:
        target = buffer[: len(buffer) - byte_bounds[-1]]
        length = _unstuff_backwards(scan, np.flatnonzero(scan == 0xFF), target)
        byte_bounds.append(byte_bounds[-1] + length)
    bit_bounds = 8 * np.array(byte_bounds, np.uint64)
    tables = layout.symbol_tables, layout.group_tables, layout.block_offsets
    end_bits = _skip_blocks(words, bit_bounds, *tables)
    return ((end_bits <= bit_bounds[1:]) & (end_bits + 8 > bit_bounds[1:])).tolist()


@dataclass(frozen=True, eq=False)
class _ScanLayout:
    """The lookup tables of a scan. Row 2k is for the start of a block, and 2k + 1 for the rest."""

    symbol_tables: IntArray
    """The entry of the next symbol, by the next `_MAX_CODE_BITS` bits."""
    group_tables: IntArray
    """The entry of all symbols whose codes are in the next `_LOOKUP_BITS` bits."""
    block_offsets: IntArray
    """Each block's first row as an index into the flattened `group_tables`."""

    @classmethod
    @lru_cache(maxsize=16)
    def from_header(cls, header: bytes, size: tuple[int, int]) -> Self:
        """Parse the bytes before the scan, and raise if they are damaged or not baseline."""
        simplejpeg.decode_jpeg_header(header)
        segments = _read_segments(header)[0]
        frame, scan = segments.pop(_FRAME_MARKER), segments.pop(_SCAN_MARKER)
        huffman_tables = _parse_huffman_tables(segments.pop(_HUFFMAN_MARKER))
        quantization_ids = segments.pop(_QUANTIZATION_MARKER)[:: 1 + _BLOCK_LENGTH]
        precision, height, width, component_count = struct.unpack_from(">BHHB", frame)
        ids, sampling, selectors = frame[6::3], frame[7::3], scan[2:-3:2]
        horizontal, vertical = np.divmod([*sampling] if component_count > 1 else [0x11], 16)
        if (
            segments.keys() - _IGNORED_MARKERS
            or (width, height) != size
            or (precision, scan[1:-3:2], scan[-3:]) != (8, ids, bytes([0, 63, 0]))
            or not set(frame[8::3]) <= set(quantization_ids) <= {0, 1, 2, 3}
        ):
            raise ValueError("The JPEG header is not that of a single baseline scan.")
        distinct_selectors, component_rows = np.unique([*selectors], return_inverse=True)
        symbol_tables = np.array(
            [
                _build_symbol_table(huffman_tables[table_id], is_ac=table_id >= 16)
                for selector in distinct_selectors.tolist()
                for table_id in (selector >> 4, 16 + selector % 16)
            ]
        )
        unit_rows = np.repeat(2 * component_rows, horizontal * vertical).astype(np.uint64)
        unit_count = -(-width // (8 * horizontal.max())) * -(-height // (8 * vertical.max()))
        block_offsets = np.resize(unit_rows << _LOOKUP_BITS, unit_count * len(unit_rows))
        return cls(symbol_tables, _build_group_tables(symbol_tables), block_offsets)


def _read_segments(data: bytes) -> tuple[dict[int, bytes], int]:
    """Return the header's concatenated contents by marker, and the offset of the scan's data."""
    segments: dict[int, bytes] = {}
    offset = data.index(JPEG_SIGNATURE, 0, len(JPEG_SIGNATURE)) + len(JPEG_SIGNATURE)
    while _SCAN_MARKER not in segments:
        prefix, marker, length = struct.unpack_from(">BBH", data, offset)
        if prefix != 0xFF:
            raise ValueError(f"Expected a JPEG marker at byte {offset}.")
        segments[marker] = segments.get(marker, b"") + data[offset + 4 : offset + 2 + length]
        offset += 2 + length
    return segments, offset


def _parse_huffman_tables(contents: bytes) -> dict[int, bytes]:
    """Return each table's code counts by length, followed by its symbols, by class and number."""
    tables, offset = {}, 0
    while offset < len(contents):
        end = offset + 17 + sum(contents[offset + 1 : offset + 17])
        tables[contents[offset]], offset = contents[offset + 1 : end], end
    return tables


def _build_symbol_table(definition: bytes, *, is_ac: bool) -> IntArray:
    """Return the entry of the symbol that each value of the next `_MAX_CODE_BITS` starts with."""
    code_counts, symbols = np.split(np.array([*definition]), [_MAX_CODE_BITS])
    code_bits = np.repeat(np.arange(1, _MAX_CODE_BITS + 1), code_counts)
    zero_runs, value_bits = np.divmod(symbols, 16)
    ends_block = is_ac & (value_bits == 0) & (zero_runs < 15)
    entries = code_bits + value_bits + _END_OF_BLOCK * ends_block
    entries += (zero_runs + 1) << _COEFFICIENT_SHIFT
    # Canonical codes ascend, and none consists only of ones.
    table = np.repeat(entries, 2 ** (_MAX_CODE_BITS - code_bits)).astype(np.uint16)
    if len(table) >= 2**_MAX_CODE_BITS or (zero_runs.any() and not is_ac):
        raise ValueError("A Huffman table is invalid.")
    return np.pad(table, (0, 2**_MAX_CODE_BITS - len(table)), constant_values=_NO_SYMBOL)


def _build_group_tables(symbol_tables: IntArray) -> IntArray:
    """Sum the entries of the symbols that each value of the next `_LOOKUP_BITS` determines."""
    rows, prefixes = np.indices((len(symbol_tables), 2**_LOOKUP_BITS))
    groups, is_open = np.zeros_like(rows), np.ones(rows.shape, bool)
    free_bits = _MAX_CODE_BITS - _LOOKUP_BITS
    while is_open.any():
        # A symbol is determined if it is the same for the lowest and the highest bits that follow.
        shifts = free_bits + (groups & _BIT_COUNT_MASK)
        first = symbol_tables[rows, (prefixes << shifts) % 2**_MAX_CODE_BITS]
        last = symbol_tables[rows, (((prefixes + 1) << shifts) - 1) % 2**_MAX_CODE_BITS]
        is_open &= (
            (first == last) & (first != _NO_SYMBOL) & (groups & _BIT_COUNT_MASK < _LOOKUP_BITS)
        )
        groups += first * is_open
        is_open &= groups & _END_OF_BLOCK == 0
        rows |= 1
    return np.where(groups, groups, _NO_SYMBOL).astype(np.uint16)


@njit(cache=True, nogil=True)
def _unstuff_backwards(scan: IntArray, escapes: IntArray, target: IntArray) -> int:
    """Fill `target` from its end with `scan`, without the zero after each of its `escapes`.

    Returns:
        The number of bytes, or 0 if an escape is followed by something else, which is a marker.
    """
    start, length = 0, 0
    for run in range(len(escapes) + 1):
        stop = escapes[run] + 1 if run < len(escapes) else len(scan)
        if run < len(escapes) and (stop == len(scan) or scan[stop] != 0):
            return 0
        for index in range(stop - start):
            target[uint64(len(target) - 1 - length - index)] = scan[uint64(start + index)]
        start, length = stop + 1, length + stop - start
    return length


@njit(cache=True, nogil=True)
def _skip_blocks(
    words: IntArray,
    bit_bounds: IntArray,
    symbol_tables: IntArray,
    group_tables: IntArray,
    block_offsets: IntArray,
) -> IntArray:
    """Return the bit at which each scan's last block ends. It is past an invalid scan's end.

    `words[i]` holds the 64 bits from byte i on, and scan k starts at `bit_bounds[k]`. Each lookup
    depends on the one before, so the scans take turns, and the processor overlaps their lookups.
    The indices are unsigned, so that Numba omits its negative-index check.
    """
    groups, block_length = group_tables.ravel(), uint64(_BLOCK_LENGTH)
    coefficient_count = uint64(len(block_offsets)) * block_length
    bits, coefficients = bit_bounds[:-1].copy(), np.zeros(len(bit_bounds) - 1, np.uint64)
    is_running = True
    while is_running:
        is_running = False
        for scan in range(len(bits)):
            bit, coefficient = bits[scan], coefficients[scan]
            if coefficient == coefficient_count or bit > bit_bounds[scan + 1]:
                continue
            is_running, window = True, words[bit >> uint64(3)] << (bit & uint64(7))
            for _ in range(_LOOKUPS_PER_WORD):
                index = coefficient % block_length
                offset = block_offsets[coefficient // block_length]
                offset += uint64(index > 0) << uint64(_LOOKUP_BITS)
                entry = uint64(groups[offset + (window >> uint64(64 - _LOOKUP_BITS))])
                # A long code, or the last symbols of a full block, are read one at a time.
                if index + (entry >> uint64(_COEFFICIENT_SHIFT)) >= block_length:
                    row = offset >> uint64(_LOOKUP_BITS)
                    entry = uint64(symbol_tables[row, window >> uint64(64 - _MAX_CODE_BITS)])
                    if index + (entry >> uint64(_COEFFICIENT_SHIFT)) > block_length:
                        bit = bit_bounds[scan + 1] + uint64(1)
                        break
                # Blocks end unpredictably, so a mask rounds up to the next one, and not a branch.
                mask = uint64(np.int8(entry) >> 7) % block_length
                coefficient += (entry >> uint64(_COEFFICIENT_SHIFT)) - uint64(1)
                coefficient = (coefficient | mask) + uint64(1)
                bit += entry & uint64(_BIT_COUNT_MASK)
                window <<= entry & uint64(_BIT_COUNT_MASK)
                if coefficient == coefficient_count:
                    break
            bits[scan], coefficients[scan] = bit, coefficient
    return bits
