"""Image formats, orientation, size limits, and the disk cache of per-image results."""

import json
import os
import struct
import zlib
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import official_layouts
import pytest
from model_helpers import create_model_builder
from PIL import ExifTags, Image
from scenes import draw_scene

from detinfuse.data.images import load_image, require_images
from detinfuse.utils import InputError
from detinfuse.utils.cache import DiskCache, get_store_directory, iter_file_stats


@pytest.mark.parametrize(
    ("mode", "color", "image_format", "expected"),
    [
        ("RGB", (200, 30, 30), "WEBP", (200, 30, 30)),
        ("RGB", (200, 30, 30), "AVIF", (200, 30, 30)),
        ("RGB", (200, 30, 30), "BMP", (200, 30, 30)),
        ("CMYK", (0, 255, 255, 0), "JPEG", (255, 0, 0)),
        ("RGBA", (0, 0, 0, 0), "PNG", (255, 255, 255)),
        ("LA", (0, 128), "PNG", (127, 127, 127)),
        ("L", 90, "GIF", (90, 90, 90)),
        ("1", 1, "TIFF", (255, 255, 255)),
        ("I;16", 32768, "PNG", (128, 128, 128)),
        ("F", 0.25, "TIFF", (64, 64, 64)),
    ],
)
def test_every_mode_and_format_decodes_regardless_of_file_name(mode, color, image_format, expected):
    Image.new(mode, (32, 16), color).save("-a ${b} é.jpg", image_format)
    [image_info] = require_images(["-a ${b} é.jpg"])
    assert (image_info.width, image_info.height) == (32, 16)
    assert load_image(image_info.path).getpixel((5, 5)) == pytest.approx(expected, abs=4)


@pytest.mark.parametrize("image_format", ["PNG", "JPEG", "TIFF"])
def test_exif_rotated_image_gives_the_same_reply_as_its_upright_copy(cli, untrained, image_format):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    rotated = Image.open(draw_scene(Path("scene.png"), 3)).transpose(Image.Transpose.ROTATE_90)
    if image_format == "JPEG":
        rotated.save("phone", image_format, exif=exif, quality=100, subsampling=0)
        # The upright copy must have the same compression artifacts.
        rotated = Image.open("phone")
    else:
        rotated.save("phone", image_format, exif=exif)
    rotated.transpose(Image.Transpose.ROTATE_270).save("upright.png")
    assert require_images(["phone"])[0][2:] == Image.open("upright.png").size
    rotated_output = cli("ask", "phone", "What?", "--config", untrained, "--json")
    upright_output = cli("ask", "upright.png", "What?", "--config", untrained, "--json")
    assert rotated_output == upright_output.replace("upright.png", "phone")
    assert "1 blue square" in json.loads(rotated_output)["detections"]


@pytest.mark.parametrize("colors", [["white"], ["black"], ["white", "black"], ["lightyellow"]])
@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_lines_on_a_transparent_background_stay_visible(colors, mode):
    image = Image.new("RGBA", (3000, 80))
    line_tops = [20 + 30 * index for index in range(len(colors))]
    for top, color in zip(line_tops, colors, strict=True):
        image.paste(color, (10, top, 2900, top + 2))
    image.convert(mode).save("lines.png")
    decoded = load_image("lines.png").convert("L")
    background = decoded.getpixel((50, 5))
    assert all(abs(decoded.getpixel((50, top)) - background) > 100 for top in line_tops)


def test_very_large_image_is_downscaled_during_decoding():
    image = Image.new("P", (16_600, 15_000))
    exif = Image.Exif()
    image.putpalette([90, 90, 90, 255, 0, 0])
    image.paste(1, (0, 0, 8300, 1500))
    exif[ExifTags.Base.Orientation] = 3
    image.save("large.png", compress_level=1, exif=exif)
    assert require_images(["large.png"])[0][2:] == (16_600, 15_000)
    decoded = load_image("large.png")
    assert decoded.size == (8300, 7500)
    assert decoded.getpixel((8000, 7400)) == (255, 0, 0) != decoded.getpixel((9, 9))


def test_llava_preprocessing_does_not_crop_a_wide_image(model):
    image = Image.new("RGB", (900, 300))
    image.paste((255, 255, 255), (0, 100, 40, 200))
    pixels = create_model_builder(model("llava")).family.preprocess_image(image)
    assert pixels[0, 28, 0] > 1.5 and pixels[0, 28, 28] < -1.5 and pixels[:, 2, 28].abs().max() < 0.02


def test_images_over_the_pixel_or_byte_limit_are_rejected():
    Image.new("1", (1, 1)).save("huge.png")
    header = b"IHDR" + struct.pack(">IIBBBBB", 20_000, 20_000, 1, 0, 0, 0, 0)
    content = Path("huge.png").read_bytes()
    Path("huge.png").write_bytes(content[:12] + header + zlib.crc32(header).to_bytes(4) + content[33:])
    with Path("long.jpg").open("wb") as file:
        file.truncate(2 << 30)
    with pytest.raises(InputError, match="(?s)250,000,000 pixels.*1 GB|1 GB.*250,000,000 pixels"):
        require_images(["huge.png", "long.jpg"])


def test_detections_are_cached_until_the_image_or_the_detector_changes(cli, untrained, table, detected):
    images = table.parent / "images"
    cli("detect", images, "--config", untrained)
    assert len(detected()) == 5
    cli("test", "--config", untrained, "--detection.objects.threshold", 0.9, "--detection.format", "raw")
    assert detected() == []
    original_stat = (images / "2.png").stat()
    draw_scene(images / "2.png", 7)
    os.utime(images / "2.png", ns=(original_stat.st_atime_ns, original_stat.st_mtime_ns))
    cli("test", "--config", untrained)
    assert detected() == ["2.png"]
    cli("detect", images, "--config", untrained, "--detection.objects.init_args.noun", "box")
    assert len(detected()) == 5
    # An argument that is a file path, such as weights, enters the cache key by the file's content.
    Path("box").write_text("trained again")
    cli("detect", images, "--config", untrained, "--detection.objects.init_args.noun", "box")
    assert len(detected()) == 5


def test_corrupt_pruned_or_unwritable_store_does_not_change_predictions(cli, untrained, detected, monkeypatch):
    def run_test(output_directory):
        """Return the predictions, and the number of images that the detector ran on."""
        cli("test", "--config", untrained, "--out", output_directory)
        return Path(output_directory, "predictions/custom.jsonl").read_text(), len(detected())

    expected, _ = run_test("first")
    assert run_test("stored") == (expected, 0)
    for index, (path, size, _) in enumerate(list(iter_file_stats(get_store_directory()))):
        garbage = b"x" * size if index % 2 else b""
        Path(path).write_bytes(Path(path).read_bytes()[: size // 2] + garbage)
    assert run_test("damaged") == (expected, 5)
    assert "5" in cli("store", "--prune", "detections", "--older_than", 1).splitlines()[4].split()
    assert run_test("kept") == (expected, 0)
    cli("store", "--prune", "all")
    assert run_test("pruned") == (expected, 5)
    # Permissions do not apply to root, so a regular file at the store's path makes it unwritable.
    Path("blocked").touch()
    monkeypatch.setenv("DETINFUSE_CACHE", "blocked")
    assert run_test("unwritable") == (expected, 5)


def test_feature_cache_stays_under_its_size_limit(cli, untrained):
    cli("test", "--config", untrained, "--feature_store_gb", 5e-6)
    assert len(list(iter_file_stats(get_store_directory() / "features"))) == 2


def _write_and_read_entries(seed):
    cache = DiskCache("detections")
    rng = np.random.default_rng(seed)
    for key in rng.integers(0, 3, 300):
        cache.put(f"key{key}", bytes([key]) * int(rng.integers(1, 100_000)))
        assert set(cache.get(f"key{key}")) == {key}


def test_concurrent_writers_never_leave_a_partial_entry():
    with ProcessPoolExecutor(3) as pool:
        list(pool.map(_write_and_read_entries, range(3)))
    assert len(list(iter_file_stats(get_store_directory()))) == 3


def test_embedded_images_and_the_shipped_recipes_need_no_writable_store(cli, untrained, tmp_path, monkeypatch):
    Path("blocked").touch()
    monkeypatch.setenv("DETINFUSE_CACHE", "blocked")
    official_layouts.mmbench(tmp_path / "mmbench")
    cli("test", "--config", untrained, "--benchmark", "mmbench=mmbench", "--out", "out")
    assert json.loads(Path("out/scores.json").read_text())["benchmarks"]["mmbench"]["n"] == 2
    assert "red square" in cli(
        "detect", "mmbench/picture.png", "--detection.objects.class_path", "colour_detector.ColourDetector"
    )
