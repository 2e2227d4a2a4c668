"""Image decoding, validation and hashing. Detectors and models all decode through here, so they get the same pixels."""

import base64
import functools
import hashlib
import io
import logging
import math
import struct
import tempfile
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from pi_heif import register_heif_opener
from PIL import ExifTags, Image, ImageFilter, ImageOps, UnidentifiedImageError
from PIL.Image import open as open_image  # Bound at import, because ultralytics replaces `Image.open`.
from PIL.TiffImagePlugin import TiffImageFile

from detinfuse.data.bit_depth import (
    STRETCHED_KEY,
    convert_to_8_bits,
    has_low_contrast,
    is_16_bit_color,
    is_high_bit_depth,
    load_low_bytes,
    stretch_color,
)
from detinfuse.data.file_names import PathResolver
from detinfuse.utils import InputError, format_list
from detinfuse.utils.cache import compute_fingerprint, get_store_directory, iter_file_stats
from detinfuse.utils.digests import get_cached_file_metadata, hash_file
from detinfuse.utils.files import write_atomically

logger = logging.getLogger(__name__)

MAX_PIXELS = 250_000_000
MAX_FILE_BYTES = 1 << 30
# A larger image is downscaled by an integer factor during decoding, because every later step copies it.
MAX_DECODED_PIXELS = 64_000_000
# The approximate size of the horizontal strips in which such an image is downscaled.
STRIP_PIXELS = 4_000_000
# Detected from the file's content, not its suffix. EPS is excluded because decoding it would start Ghostscript.
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "HEIF", "JPEG2000", "PPM")
# The bits of a TIFF's NewSubfileType that mark a reduced copy of another page, or a mask.
TIFF_AUXILIARY_BITS = 0b101
# The EXIF orientations that swap width and height.
TRANSPOSED_ORIENTATIONS = (5, 6, 7, 8)

# Bounds memory use: only one image above `MAX_DECODED_PIXELS` is decoded at a time.
_LARGE_IMAGE_LOCK = threading.Lock()
_PIXEL_LIMIT_LOCK = threading.Lock()
# One entry per open file: the value of `Image.MAX_IMAGE_PIXELS` before the first of those files was opened.
_saved_pixel_limits: list[int | None] = []

register_heif_opener()


class ImageInfo(NamedTuple):
    """An image file that has been validated.

    Attributes:
        path: The absolute path.
        digest: The cache key, which covers the file's content and any non-default decoding choice.
        width: In pixels, after applying the EXIF orientation and before any downscaling. Likewise `height`.
    """

    path: str
    digest: str
    width: int
    height: int


@contextmanager
def open_image_file(path: str | Path) -> Iterator[Image.Image]:
    """Open an image in one of `FORMATS` with the limit `MAX_PIXELS`.

    Pillow's limit is process-wide, so its previous value is restored when the last such file is closed.
    """
    with _PIXEL_LIMIT_LOCK:
        _saved_pixel_limits.append(_saved_pixel_limits[0] if _saved_pixel_limits else Image.MAX_IMAGE_PIXELS)
        Image.MAX_IMAGE_PIXELS = MAX_PIXELS
    try:
        with open_image(path, formats=FORMATS) as image:
            yield image
    finally:
        with _PIXEL_LIMIT_LOCK:
            saved_limit = _saved_pixel_limits.pop()
            Image.MAX_IMAGE_PIXELS = MAX_PIXELS if _saved_pixel_limits else saved_limit


def _decode_image(path: str | Path, use_draft: bool = False) -> tuple[Image.Image, tuple[int, int]]:
    """Return the file's first frame, without its EXIF orientation applied, and its original (width, height).

    Args:
        use_draft: Decode a JPEG at reduced resolution. This is faster, and still detects a truncated file.
    """
    if Path(path).stat().st_size > MAX_FILE_BYTES:
        raise InputError(f"{path}: the file is over the limit of {MAX_FILE_BYTES >> 30} GB for an image")
    try:
        with open_image_file(path) as image:
            size = image.size
            pixel_count = image.width * image.height
            if pixel_count > MAX_PIXELS:
                raise Image.DecompressionBombError
            if use_draft and image.format in ("JPEG", "MPO"):
                image.draft(None, (1, 1))
                image.load()
                return image, size
            with _LARGE_IMAGE_LOCK if pixel_count > MAX_DECODED_PIXELS else nullcontext():
                has_low_bytes = is_16_bit_color(image)
                image.load()
                size = image.size
                downscaled = _downscale_large_image(image)
                if downscaled is not image:
                    image.close()
                    return downscaled, size
            if has_low_bytes and has_low_contrast(image):
                with open_image_file(path) as low_bytes:
                    load_low_bytes(low_bytes)
                    return stretch_color(image, low_bytes), size
            return image, size
    except MemoryError:
        raise InputError(f"{path}: there is not enough memory to decode this image") from None
    except Image.DecompressionBombError:
        raise InputError(f"{path}: the image is over the limit of {MAX_PIXELS:,} pixels") from None
    except UnidentifiedImageError:
        raise InputError(f"{path}: not an image in one of these formats: {', '.join(FORMATS)}") from None
    except (OSError, SyntaxError, ValueError, EOFError, RuntimeError) as error:
        raise InputError(f"{path}: the image cannot be read ({error})") from None


def _downscale_large_image(image: Image.Image) -> Image.Image:
    """Reduce `image` to at most `MAX_DECODED_PIXELS`, in strips to avoid a second full-size copy."""
    factor = math.ceil(math.sqrt(image.width * image.height / MAX_DECODED_PIXELS))
    if factor <= 1:
        return image
    color_mode = "RGBA" if image.has_transparency_data else "RGB"
    mode = "F" if is_high_bit_depth(image) else color_mode
    downscaled = Image.new(mode, (math.ceil(image.width / factor), math.ceil(image.height / factor)))
    strip_height = factor * max(STRIP_PIXELS // (image.width * factor), 1)
    for top in range(0, image.height, strip_height):
        strip = image.crop((0, top, image.width, min(top + strip_height, image.height)))
        downscaled.paste(strip.convert(mode).reduce(factor), (0, top // factor))
    if image.mode.startswith("I;16"):
        downscaled = downscaled.point(lambda value: value / 65535)
    downscaled.getexif()[ExifTags.Base.Orientation] = image.getexif().get(ExifTags.Base.Orientation, 1)
    return downscaled


def _select_background_color(image: Image.Image) -> str:
    """Return the color for transparent regions: white, unless the content next to them would be invisible on white.

    The returned name is part of `ImageInfo.digest`.
    """
    if not image.has_transparency_data or is_high_bit_depth(image):
        return "white"
    thumbnail = image.convert("RGBA").reduce(max(max(image.size) // 1024, 1))
    alpha = thumbnail.getchannel("A")
    lightness = np.asarray(thumbnail.convert("L"))
    # Largest for an opaque pixel with a transparent neighbor.
    edge_weights = np.asarray(alpha, dtype=float) * (255 - np.asarray(alpha.filter(ImageFilter.MinFilter(3))))
    min_weight = 0.1 * edge_weights.sum()
    has_light_edges = edge_weights[lightness > 200].sum() > min_weight
    has_dark_edges = edge_weights[lightness < 70].sum() > min_weight
    if not has_light_edges:
        return "white"
    return "grey" if has_dark_edges else "black"


def to_upright_rgb(image: Image.Image) -> Image.Image:
    """Apply the EXIF orientation, convert to 8-bit RGB, and composite any transparency onto a background."""
    background_color = _select_background_color(image)
    image = ImageOps.exif_transpose(image)
    if is_high_bit_depth(image):
        image = convert_to_8_bits(image)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, background_color), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def load_image(path: str | Path) -> Image.Image:
    """Decode the file's first frame as upright 8-bit RGB, downscaled to at most `MAX_DECODED_PIXELS`."""
    image, _ = _decode_image(path)
    return to_upright_rgb(image)


def to_data_url(image: Image.Image, max_side: int, image_format: str = "JPEG", **save_options: Any) -> str:
    """Downscale `image` in place to `max_side` pixels, and encode it without metadata such as its GPS position."""
    buffer = io.BytesIO()
    image.thumbnail((max_side, max_side))
    image.info.clear()
    image.save(buffer, image_format, **save_options)
    return f"data:image/{image_format.lower()};base64,{base64.b64encode(buffer.getvalue()).decode()}"


def inspect_image(path: str) -> tuple[str, int, int]:
    """Decode a file without using the metadata cache, and return the `digest`, `width` and `height` of `ImageInfo`."""
    image, (width, height) = _decode_image(path, use_draft=True)
    if image.getexif().get(ExifTags.Base.Orientation) in TRANSPOSED_ORIENTATIONS:
        width, height = height, width
    # The digest is the cache key, so it covers each decoding choice that differs from the default.
    digest = hash_file(path)
    background_color = _select_background_color(image)
    if background_color != "white":
        digest = compute_fingerprint([digest, background_color])
    if is_high_bit_depth(image):
        image = convert_to_8_bits(image)
    if image.info.get(STRETCHED_KEY):
        digest = compute_fingerprint([digest, "stretched"])
    return digest, width, height


def count_frames(path: str | Path) -> int:
    """Count a file's pages or animation frames, without its thumbnails, pyramid levels, masks and depth maps."""
    frame_count = 1
    with open_image_file(path) as image:
        # A phone's JPEG is an MPO if it has a gain map or a preview.
        if image.format == "MPO":
            return 1
        try:
            if not isinstance(image, TiffImageFile):
                return getattr(image, "n_frames", 1)
            for index in range(1, image.n_frames):
                image.seek(index)
                if not image.tag_v2.get(ExifTags.Base.NewSubfileType, 0) & TIFF_AUXILIARY_BITS:
                    frame_count += 1
        except (OSError, SyntaxError, ValueError, EOFError, TypeError, IndexError, struct.error):
            # A later frame is corrupt. The first frame is still usable.
            frame_count += 1
    return frame_count


def _read_metadata(path: str) -> tuple[str, int, int, int]:
    return *inspect_image(path), count_frames(path)


def check_images(paths: Iterable[str], report_frames: bool = True) -> dict[str, ImageInfo | InputError]:
    """Validate and hash image files. Results are cached, so an unchanged file is not read again.

    Args:
        paths: Absolute paths. A missing path is also matched in another letter case or Unicode normalization form.
        report_frames: Warn about files with several pages or frames, of which only the first is read.

    Returns:
        For each path, its `ImageInfo` or the error that makes it unusable.
    """
    # Cache entries of the kind "photos" predate contrast stretching, and have no frame count.
    metadata = get_cached_file_metadata(paths, _read_metadata, "images")
    resolver = PathResolver()
    failed_paths = [path for path, entry in metadata.items() if isinstance(entry, InputError)]
    resolved_paths = {path: match for path in failed_paths if (match := str(resolver.resolve_path(Path(path)))) != path}
    resolved_metadata = get_cached_file_metadata(resolved_paths.values(), _read_metadata, "images")
    metadata |= {path: resolved_metadata[match] for path, match in resolved_paths.items()}
    images: dict[str, ImageInfo | InputError] = {}
    frame_warnings = []
    for path, entry in metadata.items():
        if isinstance(entry, InputError):
            images[path] = entry
            continue
        digest, width, height, frame_count = entry
        images[path] = ImageInfo(resolved_paths.get(path, path), digest, width, height)
        if frame_count > 1:
            frame_warnings.append(f"{path}: only page or frame 1 of {frame_count:,} is read")
    if frame_warnings and report_frames:
        logger.warning(
            f"To use every page or frame, save each as a separate file:{format_list(sorted(frame_warnings), 20)}"
        )
    return images


def require_images(paths: Sequence[str | Path], report_frames: bool = True) -> list[ImageInfo]:
    """Return the `ImageInfo` of each path, in order.

    Raises:
        InputError: If any file is missing or cannot be decoded. The message lists those files.
    """
    absolute_paths = [str(Path(path).expanduser().absolute()) for path in paths]
    results = check_images(absolute_paths, report_frames)
    errors = [result for result in results.values() if isinstance(result, InputError)]
    if len(errors) == 1:
        raise errors[0]
    if errors:
        raise InputError(f"{len(errors):,} images cannot be used:{format_list(errors, 20)}")
    return [image for path in absolute_paths if isinstance(image := results[path], ImageInfo)]


def has_image_suffix(name: str) -> bool:
    return Image.registered_extensions().get(Path(name).suffix.lower()) in FORMATS


def list_image_files(path: str) -> list[str]:
    """Return the sorted files with an image suffix under the directory `path`, or `[path]` if it is no directory."""
    if not Path(path).is_dir():
        return [path]
    # macOS writes extended attributes to files named `._NAME`.
    files = sorted(file for file, _, _ in iter_file_stats(path) if has_image_suffix(file) and "/._" not in file)
    if not files:
        raise InputError(f"{path}: there are no images in this directory")
    return files


@functools.cache
def _get_temporary_directory() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="detinfuse-")


def save_embedded_image(content: bytes) -> Path:
    """Write an image that is embedded in a table to the store and return its path, so callers handle only paths."""
    digest = hashlib.sha256(content).hexdigest()[:32]
    path = get_store_directory() / "images" / digest[:2] / digest
    try:
        if not path.exists() or path.read_bytes() != content:
            with write_atomically(path, durable=False) as temporary_path:
                temporary_path.write_bytes(content)
    except OSError:
        # The store is full or read-only.
        path = Path(_get_temporary_directory().name, digest)
        path.write_bytes(content)
    return path
