"""Images of high bit depth, and files with several pages or frames."""

import hashlib
import json
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, TiffImagePlugin
from scenes import draw_scene, write_boxes

from detinfuse.cli import run_command
from detinfuse.data.images import load_image, require_images
from detinfuse.utils.digests import get_cached_file_metadata

RAMP = np.tile(np.linspace(0, 1, 64), (32, 1))
DETECTOR_FLAGS = ["--detection.objects.class_path", "colour_detector.ColourDetector"]


def hash_file(path):
    return hashlib.sha256(Path(path).read_bytes()).hexdigest()[:32]


def load_gray(path):
    return np.asarray(load_image(path).convert("L"), float)


@pytest.mark.parametrize(
    ("path", "dtype", "low", "high"),
    [
        ("a.png", "<u2", 0, 1023),
        ("a.tif", "<u2", 100, 4095),
        ("a.tif", ">u2", 0, 16383),
        ("a.tif", "<u2", 29500, 29900),
        ("a.pgm", "<u2", 0, 4095),
        ("a.jp2", "<u2", 0, 4095),
        ("a.tif", "<i4", -1000, 400),
        ("a.tif", "<f4", -60, -10),
        ("a.tif", "<f4", -1, 1),
        ("a.tif", "<f4", 0.001, 0.004),
        ("a.tif", "<f4", 290, 310),
    ],
)
def test_a_narrow_range_is_stretched_under_a_new_cache_key(path, dtype, low, high):
    Image.fromarray((low + (high - low) * RAMP).astype(dtype)).save(path)
    # The cache entry that earlier releases wrote for this file.
    get_cached_file_metadata([str(Path(path).absolute())], lambda name: (hash_file(name), 64, 32), "photos")
    np.testing.assert_allclose(load_gray(path), 255 * RAMP, atol=1.5)
    assert require_images([path])[0].digest != hash_file(path)


@pytest.mark.parametrize(("dtype", "white"), [("u1", 255), ("<u2", 65535), ("<f4", 1), ("<f4", 255)])
def test_a_wide_range_keeps_its_brightness_and_cache_key(dtype, white):
    values = 0.2 + 0.6 * RAMP
    Image.fromarray((white * values).astype(dtype)).save("a.tif")
    np.testing.assert_allclose(load_gray("a.tif"), 255 * values, atol=1)
    assert require_images(["a.tif"])[0].digest == hash_file("a.tif")


@pytest.mark.parametrize(
    ("dtype", "fill"), [("<u2", 0), ("<u2", 65535), ("<f4", -9999), ("<f4", -3.4e38), ("<f4", np.nan)]
)
def test_hot_pixels_and_fill_values_do_not_flatten_an_image(dtype, fill):
    values = 8000 + 300 * RAMP
    values[:8] = fill
    values[10, [5, 20, 40]] = [60000, 50000, 3]
    Image.fromarray(values.astype(dtype)).save("a.tif")
    row = load_gray("a.tif")[20]
    assert row[-1] - row[0] > 120 and (np.diff(row) > 0).all()


def write_color_png(path, values):
    """Pillow cannot write 16-bit color."""
    header = struct.pack(">IIBBBBB", values.shape[1], values.shape[0], 16, 2, 0, 0, 0)
    pixels = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in values))
    content = b"\x89PNG\r\n\x1a\n"
    for chunk in (b"IHDR" + header, b"IDAT" + pixels, b"IEND"):
        content += (len(chunk) - 4).to_bytes(4) + chunk + zlib.crc32(chunk).to_bytes(4)
    Path(path).write_bytes(content)


def write_color_tiff(path, values, is_compressed):
    pixels = values.astype("<u2").tobytes()
    pixels = zlib.compress(pixels) if is_compressed else pixels
    tags = {256: values.shape[1], 257: values.shape[0], 258: 16, 259: 8 if is_compressed else 1, 262: 2, 273: 8}
    tags |= {277: 3, 278: values.shape[0], 279: len(pixels)}
    directory = b"".join(struct.pack("<HHII", tag, 3, 1, value) for tag, value in tags.items())
    header = struct.pack("<2sHI", b"II", 42, 8 + len(pixels))
    Path(path).write_bytes(header + pixels + struct.pack("<H", len(tags)) + directory + bytes(4))


@pytest.mark.parametrize("white", [1023, 65535])
@pytest.mark.parametrize("path", ["a.png", "raw.tif", "deflate.tif"])
def test_16_bit_color_keeps_its_levels(path, white):
    values = np.stack([RAMP, 1 - RAMP, RAMP / 2], -1)
    if path == "a.png":
        write_color_png(path, white * values)
    else:
        write_color_tiff(path, white * values, path == "deflate.tif")
    np.testing.assert_allclose(np.asarray(load_image(path)), 255 * values, atol=1.5)
    assert (require_images([path])[0].digest == hash_file(path)) == (white == 65535)


def write_frames(path, image_format=None):
    first_frame, *other_frames = (Image.new("RGB", (96, 64), color) for color in ("red", "green", "blue"))
    first_frame.save(path, image_format, save_all=True, append_images=other_frames)


@pytest.mark.parametrize("path", ["a.tif", "a.gif", "a.png", "a.webp", "a.avif"])
def test_unread_frames_are_reported_on_every_run(path, capsys):
    write_frames(path)
    for _ in range(2):
        [image] = require_images([path])
        assert f"{path}: only page or frame 1 of 3 is read" in capsys.readouterr().err
    assert image.digest == hash_file(path)


def test_previews_are_not_pages(capsys):
    write_frames("phone.jpg", "MPO")
    with TiffImagePlugin.AppendingTiffWriter("pyramid.tif", new=True) as writer:
        for subfile_type, side in ((0, 64), (1, 32)):
            Image.new("L", (side, side)).save(writer, "TIFF", tiffinfo={254: subfile_type})
            writer.newFrame()
    require_images(["phone.jpg", "pyramid.tif"])
    assert Image.open("pyramid.tif").n_frames == 2 and not capsys.readouterr().err


@pytest.mark.parametrize(
    "arguments",
    [["detect", "set/images", *DETECTOR_FLAGS], ["prepare", "--boxes", "set", "--out", "questions"]],
)
def test_commands_report_an_unread_page_once(arguments, capsys):
    write_boxes(Path("set"), 20)
    write_frames("set/images/0.png", "TIFF")
    run_command(arguments)
    assert capsys.readouterr().err.count("0.png: only page or frame 1 of 3") == 1


def test_ask_reports_an_unread_page_once(untrained, capsys):
    write_frames("scan.tif")
    run_command(["ask", "scan.tif", "What?", "--config", str(untrained)])
    assert capsys.readouterr().err.count("scan.tif: only page or frame 1 of 3") == 1


def test_the_server_rejects_an_image_with_several_pages():
    from detinfuse.inference.serving.completions import _store_request_image
    from detinfuse.inference.serving.protocol import ApiError

    write_frames("scan.tif")
    with Path("upload").open("wb") as file, pytest.raises(ApiError, match="3 pages or frames"):
        _store_request_image(file, Path("scan.tif").read_bytes())


def test_an_external_detector_gets_the_stretched_image(cli):
    Image.fromarray((1023 * RAMP).astype("<u2")).save("deep.png")
    draw_scene(Path("plain.png"), 0)
    rows = [{"image": name, "question": "What?", "answer": "A ramp"} for name in ("deep.png", "plain.png")]
    Path("table.jsonl").write_text("\n".join(map(json.dumps, rows)))
    cli("prepare", "table.jsonl", "--list_images", "list")
    files = [Path(image["file_name"]) for image in json.loads(Path("list/images.json").read_text())["images"]]
    [copy] = [file for file in files if file.name != "plain.png"]
    np.testing.assert_allclose(np.asarray(Image.open(copy).convert("L")), 255 * RAMP, atol=1.5)
