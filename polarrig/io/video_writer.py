"""Encoding of images as an H.264 video, and joining of such videos."""

from collections.abc import Iterable, Sequence
from fractions import Fraction
from pathlib import Path

import av

from polarrig.utils.arrays import ImageArray
from polarrig.utils.files import write_atomically


def write_video(path: Path, images: Iterable[ImageArray], fps: float, comment: str = "") -> None:
    """Atomically write an MP4 file.

    Args:
        path: The file to write.
        images: BGR images of one size, shape (height, width, 3). H.264 needs both to be even.
        fps: The frame rate.
        comment: The text of the file's `comment` metadata, if any.
    """
    with write_atomically(path) as temporary_path, av.open(str(temporary_path), "w") as video:
        if comment:
            video.metadata["comment"] = comment
        frame_rate = Fraction(fps).limit_denominator(1001)
        stream = video.add_stream("h264", frame_rate, {"preset": "veryfast"})
        for index, image in enumerate(images):
            if index == 0:
                stream.codec_context.height, stream.codec_context.width = image.shape[:2]
            video.mux(stream.encode(av.VideoFrame.from_ndarray(image, format="bgr24")))
        video.mux(stream.encode())


def concatenate_videos(path: Path, part_paths: Sequence[Path]) -> None:
    """Atomically join files from `write_video` of one size and frame rate, without re-encoding."""
    with write_atomically(path) as temporary_path, av.open(str(temporary_path), "w") as video:
        start = 0
        for part_path in part_paths:
            with av.open(str(part_path)) as part:
                source = part.streams.video[0]
                if not video.streams:
                    video.metadata.update(part.metadata)
                    stream = video.add_stream_from_template(source)
                for packet in part.demux(source):
                    if packet.pts is not None and packet.dts is not None:
                        packet.pts, packet.dts = packet.pts + start, packet.dts + start
                        packet.stream = stream
                        video.mux(packet)
                start += source.duration or 0
