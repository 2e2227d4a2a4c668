"""Conversion of 16-bit, 32-bit and floating-point samples to 8 bits."""

from typing import Any

import numpy as np
from PIL import ExifTags, Image

# Samples that span less than this fraction of their nominal range, as those of a 14-bit sensor do, are stretched.
MIN_RANGE_FRACTION = 1 / 3
# Outliers widen the stretched range by at most this fraction on each side, so that they stay distinct.
OUTLIER_MARGIN = 0.5
# Set in `Image.info` of an image whose samples were stretched.
STRETCHED_KEY = "detinfuse.stretched"


def is_high_bit_depth(image: Image.Image) -> bool:
    """Return whether `image` has one channel of more than 8 bits. Pillow has no such mode for color."""
    return image.mode.startswith("I") or image.mode == "F"


def convert_to_8_bits(image: Image.Image) -> Image.Image:
    """Scale a high-bit-depth grayscale image by its nominal range, or stretch a narrow range. Pillow would clip it."""
    values = np.asarray(image, dtype=np.float32)
    white = 65535.0
    if not image.mode.startswith("I;16"):
        peak = float(values.max(where=np.isfinite(values), initial=0))
        white = next((limit for limit in (1, 255, 65535) if peak <= limit), peak)
    value_range = _find_stretch_range(values, white)
    converted = _scale_values(values, *(value_range or (0, white)))
    # An image with +inf also gets the stretched cache key, since earlier releases scaled it by an infinite peak.
    converted.info[STRETCHED_KEY] = value_range is not None or bool(np.isposinf(values).any())
    return converted


def has_low_contrast(high_bytes: Image.Image) -> bool:
    """Return whether a 16-bit color image may need stretching. Only then must its low bytes be decoded."""
    # Averaging suppresses hot pixels.
    values = np.asarray(high_bytes.reduce(4))[..., :3]
    return bool(np.ptp(values) < MIN_RANGE_FRACTION * 255)


def stretch_color(high_bytes: Image.Image, low_bytes: Image.Image) -> Image.Image:
    """Stretch a 16-bit color image, with one range for all channels. Return `high_bytes` if it needs no stretch."""
    values = np.asarray(high_bytes, dtype=np.float32)[..., :3] * 256 + np.asarray(low_bytes)[..., :3]
    value_range = _find_stretch_range(values, 65535)
    if value_range is None:
        return high_bytes
    stretched = _scale_values(values, *value_range)
    if high_bytes.mode == "RGBA":
        stretched.putalpha(high_bytes.getchannel("A"))
    stretched.getexif()[ExifTags.Base.Orientation] = high_bytes.getexif().get(ExifTags.Base.Orientation, 1)
    stretched.info[STRETCHED_KEY] = True
    return stretched


def _get_raw_mode(tile: Any) -> str:
    return str(tile.args[0] if isinstance(tile.args, tuple) else tile.args)


def is_16_bit_color(image: Any) -> bool:
    """Return whether an opened file, not yet loaded, has samples of which Pillow keeps only the high byte."""
    if image.format not in ("PNG", "TIFF") or not image.tile:
        return False
    return _get_raw_mode(image.tile[0]).startswith(("RGB;16", "RGBA;16", "RGBX;16"))


def load_low_bytes(image: Any) -> None:
    """Load an opened 16-bit color file with its byte order reversed, so that Pillow keeps each sample's low byte."""
    raw_mode = _get_raw_mode(image.tile[0])
    is_big_endian = raw_mode.endswith("B") or (raw_mode.endswith("N") and not np.little_endian)
    raw_mode = raw_mode[:-1] + ("L" if is_big_endian else "B")
    image.tile = [
        tile._replace(args=(raw_mode, *tile.args[1:]) if isinstance(tile.args, tuple) else raw_mode)
        for tile in image.tile
    ]
    image.load()


def _scale_values(values: np.ndarray, black: float, white: float) -> Image.Image:
    """Map `black` to 0 and `white` to 255, clipping values outside that range. NaN becomes 0."""
    offsets = np.nan_to_num(values, nan=black).clip(black, white) - black
    return Image.fromarray((offsets * (255 / (white - black))).round().astype(np.uint8))


def _find_stretch_range(values: np.ndarray, white: float) -> tuple[float, float] | None:
    """Return the sample values that map to black and white, or None to keep the nominal range from 0 to `white`."""
    # Geospatial tools mark missing data with NaN, or with the extremes of float32.
    values = np.where(np.abs(values) < 1e37, values, np.nan)
    minimum = float(np.fmin.reduce(values, axis=None))
    maximum = float(np.fmax.reduce(values, axis=None))
    if not minimum < maximum:
        return None
    # The extremes may be fill values, such as -9999 or a saturated column.
    without_extremes = np.where((minimum < values) & (values < maximum), values, np.nan)
    low, high = _find_contiguous_range(without_extremes) or _find_contiguous_range(values) or (minimum, maximum)
    margin = OUTLIER_MARGIN * (high - low)
    black_level = max(minimum, low - margin)
    white_level = min(maximum, high + margin)
    if low >= 0 and white_level - black_level >= MIN_RANGE_FRACTION * white:
        return None
    return black_level, white_level


def _find_contiguous_range(values: np.ndarray) -> tuple[float, float] | None:
    """Return the value range without isolated hot or dead pixels, or None if it is empty.

    A value counts only if two adjacent pixels both reach it.
    """
    pairs = [(values[1:], values[:-1]), (values[:, 1:], values[:, :-1])]
    low = min(float(np.fmin.reduce(np.maximum(*pair), axis=None, initial=np.inf)) for pair in pairs)
    high = max(float(np.fmax.reduce(np.minimum(*pair), axis=None, initial=-np.inf)) for pair in pairs)
    return (low, high) if low < high else None
