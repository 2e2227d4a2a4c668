"""Maps the image URLs of Label Studio's tasks to local files. It never downloads an image."""

import base64
import re
from collections import defaultdict
from pathlib import Path, PurePosixPath
from urllib.parse import parse_qs, unquote, urlsplit

from detinfuse.data.annotations.image_search import list_images, save_base64_image
from detinfuse.data.images import has_image_suffix
from detinfuse.data.tables import Row
from detinfuse.utils.case_folding import fold_name

# Label Studio prepends 8 digits of a UUID to the name of an uploaded file.
UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}-")
# An export with images prepends 8 digits of a hash to the name of a file from a storage.
DOWNLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}__")
DATA_URL_PREFIX = "data:image/"


def _parse_url(url: str) -> PurePosixPath:
    """Return the file path in the URL of an upload, a local storage, a cloud storage or a web server."""
    if url.startswith(("/", "http://", "https://")):
        parts = urlsplit(url)
        query = parse_qs(parts.query)
        if "fileuri" in query:
            url = base64.urlsafe_b64decode(query["fileuri"][0]).decode()
        elif parts.path.rstrip("/").endswith("/local-files"):
            # `parse_qs` would turn a plus sign into a space.
            url = unquote(parts.query.removeprefix("d="))
        else:
            url = query["filepath"][0] if "filepath" in query else unquote(parts.path)
    return PurePosixPath(url.replace("\\", "/"))


def _is_image_url(value: object) -> bool:
    if not isinstance(value, str):
        return False
    try:
        return value.startswith(DATA_URL_PREFIX) or has_image_suffix(_parse_url(value).name)
    except ValueError:
        return False


def get_image_url(data: Row) -> str:
    """Return the image among the fields of a task's `data`: the only one, or else the one named `image`."""
    urls = {name: value for name, value in data.cells.items() if _is_image_url(value)}
    if "image" in urls:
        return urls["image"]
    if len(set(urls.values())) != 1:
        raise data.make_error(
            f"the task's data must have one field with an image's URL or path, but {len(urls)} of "
            f"{', '.join(data.cells) or 'its fields'} have one"
        )
    return next(iter(urls.values()))


def _get_name_key(name: str) -> str:
    """Return `name` without letter case and without the characters that Django removes from an uploaded file's name."""
    return re.sub(r"[^-\w.]", "", fold_name(name).strip().replace(" ", "_"))


def _count_common_trailing_parts(first: PurePosixPath | Path, second: PurePosixPath | Path) -> int:
    count = 0
    for first_part, second_part in zip(reversed(first.parts), reversed(second.parts), strict=False):
        if fold_name(first_part) != fold_name(second_part):
            break
        count += 1
    return count


class TaskImageFinder:
    """Finds the image of a task by its file name, anywhere under `image_root`."""

    def __init__(self, image_root: Path) -> None:
        self._image_root = image_root
        self._images_by_key = defaultdict(list)
        for image_path in list_images(image_root):
            self._images_by_key[_get_name_key(DOWNLOAD_PREFIX.sub("", image_path.name))].append(image_path)

    def find_image(self, task: Row, url: str) -> Path:
        """Return the file with the name in `url`, or else with the name that it had before its upload."""
        if url.startswith(DATA_URL_PREFIX):
            return save_base64_image(task, url)
        path = _parse_url(url)
        if "upload" in path.parts and not self._images_by_key[_get_name_key(path.name)]:
            path = PurePosixPath(UPLOAD_PREFIX.sub("", path.name))
        candidates = self._images_by_key[_get_name_key(path.name)]
        if not candidates:
            raise task.make_error(
                f"no image under {self._image_root} is named {path.name}. Label Studio's JSON does not include the "
                "images: pass their directory with --images"
            )
        ranks = {image: (_count_common_trailing_parts(image, path), image.name == path.name) for image in candidates}
        best_images = [image for image in candidates if ranks[image] == max(ranks.values())]
        if len(best_images) > 1:
            raise task.make_error(
                f"{len(best_images)} images under {self._image_root} are named {path.name}: {best_images[0]} and "
                f"{best_images[1]}. Pass the correct directory with --images"
            )
        return best_images[0]
