"""A dataset's images as a COCO file, the input for an external detector whose results `CocoResults` then reads."""

import json
from collections.abc import Iterable
from pathlib import Path

from PIL import ExifTags

from detinfuse.benchmarks import BenchmarkSpec
from detinfuse.config.benchmarks import BenchmarkConfig
from detinfuse.config.training import TrainingConfig
from detinfuse.data.bit_depth import is_16_bit_color, is_high_bit_depth
from detinfuse.data.images import ImageInfo, open_image_file
from detinfuse.data.verified_images import load_verified_image
from detinfuse.datamodules.conversation_dataset import ConversationDataset
from detinfuse.inference.datasets import EvalDataset
from detinfuse.tools.prepare.catalog import CATALOG
from detinfuse.tools.prepare.verification import read_training_set
from detinfuse.utils import track_progress
from detinfuse.utils.files import write_atomically
from detinfuse.utils.outputs import check_overwrite_allowed, write_output

# The start of the file, which identifies it as one that `prepare` may overwrite.
SIGNATURE = rb'\{"images": \[(\]|\{"id": \d+, "file_name": ".*?", "width": \d+, "height": \d+, "content_hash")'
# 13 hexadecimal digits are 52 bits, which a double-precision JSON number represents exactly.
IMAGE_ID_HEX_DIGITS = 13


def list_dataset_images(name: str, data_root: Path, image_root: Path | None) -> list[ImageInfo]:
    """Return the images of a dataset.

    Args:
        name: A dataset of the catalog, the path of a training data file, or a benchmark as `NAME=PATH`.
        image_root: For a training data file, the directory that its image paths are relative to.
    """
    catalog_spec = CATALOG.get(name)
    if catalog_spec and catalog_spec.image_root:
        return list(read_training_set(name, data_root).images)
    if Path(name).is_file():
        config = TrainingConfig(data=[name], image_root=str(image_root) if image_root else None)
        return list(ConversationDataset(config, BenchmarkConfig()).images)
    spec = BenchmarkSpec.from_string(f"{name}={data_root / catalog_spec.annotation_path}" if catalog_spec else name)
    return [image for example in EvalDataset(spec.create_benchmark()).examples for image in example.images]


def write_image_list(images: Iterable[ImageInfo], output_directory: Path) -> Path:
    """Write `images.json` with one entry per distinct image, and return its path.

    An image that another program might not find, or might decode differently, is listed as a PNG copy in `images/`.
    """
    output_path = output_directory / "images.json"
    check_overwrite_allowed(output_path, SIGNATURE)
    images_by_digest = {image.digest: image for image in images}
    entries = []
    for digest, image in track_progress(images_by_digest.items(), "Listing images", len(images_by_digest)):
        image_path = Path(image.path)
        if _needs_copy(image):
            image_path = output_directory.absolute() / "images" / f"{digest}.png"
            pixels = load_verified_image(image).resize((image.width, image.height))
            with write_atomically(image_path, durable=False) as temporary_path:
                pixels.save(temporary_path, "PNG", compress_level=1)
        entries.append(
            {
                # Derived from the content, so that existing results remain valid when the list is rewritten.
                "id": int(digest[:IMAGE_ID_HEX_DIGITS], 16),
                "file_name": str(image_path),
                "width": image.width,
                "height": image.height,
                "content_hash": digest,
            }
        )
    write_output(output_path, json.dumps({"images": entries}), SIGNATURE)
    return output_path


def _needs_copy(image: ImageInfo) -> bool:
    """Return whether `image` exists only in the cache, or has an EXIF rotation, transparency or a high bit depth."""
    is_extracted_from_table = Path(image.path).name == image.digest
    with open_image_file(image.path) as file:
        has_high_bit_depth = is_high_bit_depth(file) or is_16_bit_color(file)
        is_rotated = file.getexif().get(ExifTags.Base.Orientation, 1) > 1
        return is_extracted_from_table or is_rotated or file.has_transparency_data or has_high_bit_depth
