"""Detects image files that change after they were hashed. Results are cached by that hash, so they would be wrong."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

from PIL import Image

from detinfuse.data.images import ImageInfo, inspect_image, load_image
from detinfuse.utils import InputError
from detinfuse.utils.digests import get_file_stamp, hash_file


class ImageChangedError(InputError):
    """An image file was modified or removed after it was hashed."""


def _read_file_state(path: str) -> tuple[list[int], str]:
    """Return the file's stamp and content hash. The stamp reveals a file that was modified and then restored."""
    try:
        return get_file_stamp(path), hash_file(path)
    except OSError as error:
        raise ImageChangedError(f"{path}: the image can no longer be read ({error.strerror})") from None


def _matches_digest(image_info: ImageInfo, content_hash: str) -> bool:
    # The features of a view are cached under DIGEST-VIEW.
    digest = image_info.digest.partition("-")[0]
    if digest == content_hash:
        return True
    # Some digests also cover how the file is decoded, such as the background of a transparent image.
    with suppress(InputError, OSError):
        return digest == inspect_image(image_info.path)[0]
    return False


def _make_modified_error(path: str) -> ImageChangedError:
    return ImageChangedError(f"{path}: the image was modified after it was hashed. Run the command again")


@contextmanager
def verify_images(image_infos: Iterable[ImageInfo]) -> Iterator[None]:
    """Check each file against its digest before and after the block. Cache the block's results only after it exits.

    Raises:
        ImageChangedError: If a file differs or is missing. It replaces any error that the block raised.
    """
    states = {}
    for image_info in dict.fromkeys(image_infos):
        stamp, content_hash = _read_file_state(image_info.path)
        if not _matches_digest(image_info, content_hash):
            raise _make_modified_error(image_info.path)
        states[image_info.path] = stamp, content_hash
    try:
        yield
    finally:
        for path, state in states.items():
            if _read_file_state(path) != state:
                raise _make_modified_error(path)


def load_verified_image(image_info: ImageInfo) -> Image.Image:
    """Decode the content that `image_info.digest` identifies, or raise `ImageChangedError`."""
    with verify_images([image_info]):
        return load_image(image_info.path)
