"""Images and video frames are decoded as they were meant, or reported as corrupt."""

from contextlib import suppress

import av
import cv2
import numpy as np
import pytest
from PIL import Image

from polarrig.errors import UnreadableImage
from polarrig.io.footage import ImageFileStream
from polarrig.io.images import encode_image, read_image
from polarrig.io.video import VideoStream


def make_image(seed=0):
    noise = np.random.default_rng(seed).integers(256, size=(24, 32, 3), dtype=np.uint8)
    return cv2.resize(noise, (160, 120), interpolation=cv2.INTER_CUBIC)


def zero_block(data, offset, size):
    return data[:offset] + bytes(size) + data[offset + size :]


def write_video(path, codec, frame_count, **display):
    with av.open(str(path), "w") as container:
        stream = container.add_stream(
            codec,
            25,
            {"g": "6", "sc_threshold": "0"} if frame_count > 1 and codec == "h264" else {},
        )
        context = stream.codec_context
        context.width, context.height = 160, 120
        context.pix_fmt = "yuvj420p" if codec == "mjpeg" else "yuv420p"
        if display:
            stream.set_display_rotation(display["degrees"], hflip=display["hflip"])
        for seed in range(frame_count):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(make_image(seed), "bgr24")))
        container.mux(stream.encode())
    return path


@pytest.mark.parametrize(
    ("suffix", "size"), [(".jpg", 40), (".jpg", 512), (".png", 40), (".tif", 512)]
)
def test_an_image_with_a_zeroed_block_is_corrupt(tmp_path, suffix, size):
    path, data = tmp_path / f"image{suffix}", encode_image(suffix, make_image())
    path.write_bytes(data)
    assert (read_image(path) == cv2.imread(str(path))).all()
    for offset in np.linspace(0.2, 0.8, 10) * len(data):
        path.write_bytes(zero_block(data, int(offset), size))
        with pytest.raises(UnreadableImage, match="damaged"):
            read_image(path)


@pytest.mark.parametrize("variant", ["optimize", "progressive", "exif", "padding", "trailer"])
def test_unusual_but_intact_jpegs_are_read(tmp_path, variant):
    path, exif = tmp_path / "image.jpg", Image.Exif()
    exif[0x0112] = 6  # The orientation.
    options = {variant: exif if variant == "exif" else True}
    Image.fromarray(np.pad(make_image(), ((0, 400), (0, 0), (0, 0)))).save(path, **options)
    expected, data = cv2.imread(str(path)), path.read_bytes()
    if variant == "padding":
        path.write_bytes(data[:-2] + b"\1\2\3\4" + data[-2:])
    if variant == "trailer":
        path.write_bytes(data + bytes(500) + b"trailer")
    assert (read_image(path) == expected).all()


@pytest.mark.parametrize("bit_depth", [8, 10, 12, 14, 16])
@pytest.mark.parametrize("is_gray", [False, True])
def test_16_bit_files_are_read_at_their_true_bit_depth(tmp_path, bit_depth, is_gray):
    bright = make_image()[..., :1] if is_gray else make_image()
    images, paths = [bright // 8, bright], [tmp_path / "0.png", tmp_path / "1.png"]
    for image, path in zip(images, paths, strict=True):
        path.write_bytes(encode_image(".png", image.astype(np.uint16) << (bit_depth - 8)))
    stream = ImageFileStream(paths, np.arange(2))
    for index, image in enumerate(images):
        assert stream.read(index).shape == (120, 160, 3) and (stream.read(index) == image).all()


@pytest.mark.parametrize("degrees", [0, 90, 180, -90])
@pytest.mark.parametrize("hflip", [False, True])
def test_the_display_matrix_is_applied(tmp_path, degrees, hflip):
    stored = VideoStream(write_video(tmp_path / "plain.mp4", "h264", 1)).read(0)
    path = write_video(tmp_path / "video.mp4", "h264", 1, degrees=degrees, hflip=hflip)
    expected = np.rot90(stored, degrees // 90)[:, :: -1 if hflip else 1]
    assert (VideoStream(path).read(0) == expected).all()


@pytest.mark.parametrize(("suffix", "codec"), [("mp4", "h264"), ("mov", "mjpeg")])
def test_a_damaged_video_gives_no_garbled_frame(tmp_path, suffix, codec):
    intact = VideoStream(write_video(tmp_path / f"intact.{suffix}", codec, 18))
    data, expected = intact.path.read_bytes(), [intact.read(index) for index in range(18)]
    for offset in np.linspace(0.2, 0.8, 5) * len(data):
        path = tmp_path / f"{offset}.{suffix}"
        path.write_bytes(zero_block(data, int(offset), 256))
        video, read_count = VideoStream(path, intact.times_ns), 0
        for index in np.random.default_rng(0).permutation(18):
            with suppress(UnreadableImage):
                assert (video.read(index) == expected[index]).all()
                read_count += 1
        assert 6 <= read_count < 18


def test_stepping_back_to_a_skipped_frame_needs_no_seek(tmp_path, monkeypatch):
    write_video(path := tmp_path / "a.mp4", "mpeg4", 9)
    expected = [*map(VideoStream(path).read, range(9))]
    (stream := VideoStream(path)).read(0)
    monkeypatch.delattr(VideoStream, "_seek_to_keyframe")
    for index in (4, 8, 2, 1, 3, 6, 5, 7):
        np.testing.assert_array_equal(stream.read(index), expected[index])
