"""Matches the images of a YOLO dataset with their label files."""

import itertools
import logging
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from detinfuse.data.annotations.raw import RawAnnotations, RawImage, infer_split_from_path
from detinfuse.data.annotations.yolo_classes import ClassList
from detinfuse.data.file_names import PathResolver
from detinfuse.data.images import list_image_files
from detinfuse.data.tables.json_files import iter_text_lines
from detinfuse.data.tables.splits import match_split_name
from detinfuse.utils import InputError, format_list
from detinfuse.utils.case_folding import fold_name

logger = logging.getLogger(__name__)

# The suffixes that ultralytics reads.
IMAGE_SUFFIXES = tuple(f".{name}" for name in "avif bmp dng heic heif jp2 jpeg jpg mpo png tif tiff webp".split())
TEXT_FILE_PATTERN = "[!.]*.[tT][xX][tT]"

# An image, and its label file if it has one.
ImageLabelPair = tuple[RawImage, Path | None]


def _locate_path(
    raw_path: str, base_directories: Sequence[Path], file_directory: Path, resolver: PathResolver
) -> Path | None:
    """Return the existing path that `raw_path`, an entry of a `data.yaml` or an image list, refers to.

    It is tried under each of `base_directories`. It may be another machine's path, so its trailing components are
    then tried under `file_directory`, the directory of the file that has the entry.
    """
    path = Path(raw_path.replace("\\", "/"))
    # The last component alone, such as `images` or an image's name, could match another split.
    is_split_name = infer_split_from_path(Path(path.name)) and path.suffix.lower() not in IMAGE_SUFFIXES
    min_part_count = 1 if is_split_name else 2
    # Roboflow writes ../train/images for train/images.
    variants = path, str(path).removeprefix("../")
    candidates = [directory / variant for directory in base_directories for variant in variants]
    for start in range(1, len(path.parts) - min_part_count + 1):
        candidates.append(file_directory.joinpath(*path.parts[start:]))
    return next(filter(Path.exists, itertools.chain(candidates, map(resolver.resolve_path, candidates))), None)


def _iter_source_images(
    source: Path, base_directories: Sequence[Path], resolver: PathResolver
) -> Iterator[tuple[Path, str]]:
    """Yield (image path, location) for a directory or a text file of image paths. A directory's locations are ""."""
    if source.is_dir():
        for file in sorted(source.rglob("*.*")):
            is_hidden = "/." in f"/{file.relative_to(source)}"
            if not is_hidden and file.suffix.lower() in IMAGE_SUFFIXES:
                yield file, ""
        return
    for line_number, line in enumerate(map(str.strip, iter_text_lines(source)), 1):
        if line.lower().endswith(IMAGE_SUFFIXES):
            image_path = _locate_path(line, [source.parent, *base_directories, Path.cwd()], source.parent, resolver)
            yield image_path or source.parent / line, f"{source}, line {line_number}"


def _replace_last_part(directory: Path, old: str, new: str) -> Path:
    """Replace the last path component that equals `old`, in any letter case."""
    return Path(re.sub(rf"(?is)^(.*)/{old}/", rf"\1/{new}/", f"{directory}/"))


def get_label_directory(image: Path) -> Path:
    """Return `image.parent` with `labels` in place of its last `images` directory."""
    return _replace_last_part(image.parent, "images", "labels")


def _find_label_file(image: Path, resolver: PathResolver) -> Path | None:
    for directory in (get_label_directory(image), image.parent):
        for name in (image.stem, image.name):
            if (file := resolver.resolve_path(directory / f"{name}.txt")).is_file():
                return file
    return None


def _has_boxes(file: Path) -> bool:
    """Return whether `file` starts with a class ID and four numbers."""
    with file.open("rb") as stream:
        return bool(re.match(rb"(\xef\xbb\xbf)?\s*\d[\d.]*([ \t]+[-\d.eE+]+){4}", stream.read(200)))


def _find_orphans(pairs: Sequence[ImageLabelPair], resolver: PathResolver) -> list[Path]:
    """Return the label files that have boxes but no image, either in `pairs` or in a split that is not listed."""
    image_directories = {image.path.parent for image, _ in pairs}
    files = {file for directory in image_directories for file in directory.glob(TEXT_FILE_PATTERN)}
    label_roots = {match[0] for path in image_directories if (match := re.match(r"(?is).*/images/", f"{path}/"))}
    for label_root in label_roots:
        files.update(resolver.resolve_path(Path(label_root).with_name("labels")).rglob(TEXT_FILE_PATTERN))
    unpaired_files = files - {file for _, file in pairs}
    for label_directory in {file.parent for file in unpaired_files}:
        for directory in {
            label_directory,
            resolver.resolve_path(_replace_last_part(label_directory, "labels", "images")),
        }:
            images = (image for image in directory.glob("*.*") if image.suffix.lower() in IMAGE_SUFFIXES)
            unpaired_files.difference_update(_find_label_file(image, resolver) for image in images)
    return sorted(filter(_has_boxes, unpaired_files))


def _iter_yaml_images(class_list: ClassList, resolver: PathResolver) -> Iterator[RawImage]:
    """Yield the images of every split that a `data.yaml` declares."""
    file = class_list.file
    dataset_path = Path(str(class_list.config.get("path") or ".").replace("\\", "/"))
    base_directories = [file.parent / dataset_path, file.parent]
    if dataset_path != Path():
        base_directories.insert(0, dataset_path.absolute())
    for key, value in class_list.config.items():
        split = match_split_name(key)
        if not split:
            continue
        raw_paths = value if isinstance(value, list) else [value]
        for raw_path in raw_paths:
            # All YAML values were loaded as strings, including null.
            if raw_path in ("", "null", "~"):
                continue
            if source := _locate_path(str(raw_path), base_directories, file.parent, resolver):
                for image_path, location in _iter_source_images(source, base_directories, resolver):
                    yield RawImage(image_path, location or str(file), split)
            elif split == "train" or len(raw_paths) > 1:
                raise InputError(f"{file}: the {key} path {raw_path} does not exist, as given or under {file.parent}")
            else:
                # Roboflow declares all three splits, even those that it does not export.
                logger.warning(f"{file}: the {key} path {raw_path} does not exist, so that split is skipped.")


def match_yaml_images(class_list: ClassList) -> list[ImageLabelPair]:
    """Match the images of the splits that a `data.yaml` declares with their label files."""
    resolver = PathResolver()
    pairs = [(image, _find_label_file(image.path, resolver)) for image in _iter_yaml_images(class_list, resolver)]
    # If both A.png and a.png exist, a.txt belongs only to a.png.
    exact_files = {file for image, file in pairs if file and file.stem == image.path.stem}
    for index, (image, file) in enumerate(pairs):
        if file and file in exact_files and file.stem != image.path.stem:
            pairs[index] = image, None
    orphans = _find_orphans(pairs, resolver)
    if not orphans:
        return pairs
    # Public datasets such as coco128 have a few stale label files, so these alone are not an error.
    message = f"{class_list.file}: {len(orphans):,} label files match no image:{format_list(orphans, 20)}"
    labeled_pairs: list[ImageLabelPair] = [(image, file) for image, file in pairs if file]
    unlabeled_paths = [image.path for image, file in pairs if not file]
    empty_splits = {image.split for image, _ in pairs} - {image.split for image, _ in labeled_pairs} - {"test"}
    if empty_splits:
        raise InputError(
            f"{message}\nNo {min(empty_splits)} image has a label file. Give each label file the stem of its image"
        )
    logger.warning(message)
    if unlabeled_paths:
        logger.warning(
            f"Those label files may belong to the {len(unlabeled_paths):,} images without one, "
            f"so these images are skipped instead of counted as empty:{format_list(unlabeled_paths, 20)}"
        )
    return labeled_pairs


def _get_pairing_key(file: Path, root: Path) -> str:
    """Return the relative path without its suffix or any `images` or `labels` directory."""
    parts = file.relative_to(root).with_suffix("").parts
    return "/".join([*(part for part in parts[:-1] if part.lower() not in ("images", "labels")), parts[-1]])


def _is_in_labels_directory(file: Path, root: Path) -> bool:
    return "labels" in map(str.lower, file.relative_to(root).parts)


def find_label_files(root: Path) -> list[Path]:
    """Return the text files under `root` that may be label files."""
    files = (file for file in sorted(root.rglob(TEXT_FILE_PATTERN)) if "ImageSets" not in file.relative_to(root).parts)
    files = (file for file in files if not file.name.startswith(("classes.", "Classes.", "README", "class_names.")))
    # CVAT's train.txt and default.txt list images.
    return [
        file
        for file in files
        if _is_in_labels_directory(file, root)
        or not (match_split_name(file.stem) or file.name == "default.txt")
        or _has_boxes(file)
    ]


def match_directory_images(
    root: Path, image_root: Path | None, excluded_directories: Sequence[Path], annotations: RawAnnotations
) -> list[ImageLabelPair]:
    """Match the images under `image_root` or `root` with the label files under `root`, by their relative paths.

    Image directories without any label file are skipped, since they usually contain plots or visualizations.

    Args:
        excluded_directories: Directories that are read through a `data.yaml` instead.
        annotations: Receives an error for each label file without an image.
    """
    files = [file for file in find_label_files(root) if not any(map(file.is_relative_to, excluded_directories))]
    if not files:
        return []
    files_in_labels = [file for file in files if _is_in_labels_directory(file, root)]
    required_files = files_in_labels or [file for file in files if not excluded_directories or _has_boxes(file)]
    images = [Path(name) for name in list_image_files(str(image_root or root))]
    images = [image for image in images if not any(map(image.is_relative_to, excluded_directories))]
    files_by_key = {_get_pairing_key(file, root): file for file in files + files_in_labels}
    keys = [_get_pairing_key(image, image_root or root) for image in images]
    label_files = _match_keys(images, keys, files_by_key)
    if image_root:
        # `image_root` need not mirror the subdirectories of the label files, provided that the stems are unique.
        files_by_stem = {file.stem: file for file in required_files}
        flat_matches = _match_keys(images, [image.stem for image in images], files_by_stem)
        if len(required_files) == len(set(flat_matches) - {None}):
            label_files = [file or match for file, match in zip(label_files, flat_matches, strict=True)]
    image_directories = {image.parent for image, file in zip(images, label_files, strict=True) if file}
    if not files_in_labels:
        image_directories |= {file.parent for file in files}
    pairs: list[ImageLabelPair] = []
    for image, file in zip(images, label_files, strict=True):
        if image.parent in image_directories:
            directory = file.parent.relative_to(root) if file else image.parent.relative_to(image_root or root)
            pairs.append((RawImage(image, str(root), infer_split_from_path(directory)), file))
    if skipped_directories := sorted({image.parent for image in images} - image_directories):
        logger.warning(
            f"{root}: skipping image directories without YOLO label files:{format_list(skipped_directories)}"
        )
    orphans = sorted(set(required_files).difference(label_files))
    annotations.errors += [InputError(f"{file}, line 1: these labels have no image") for file in orphans]
    return pairs


def _match_keys(images: list[Path], keys: list[str], files_by_key: dict[str, Path]) -> list[Path | None]:
    """Match each image's key exactly, or else with the one unmatched file whose key is equivalent."""
    equivalents = defaultdict(list)
    for key in files_by_key.keys() - keys:
        equivalents[fold_name(key)].append(files_by_key[key])
    files: list[Path | None] = []
    for image, key in zip(images, keys, strict=True):
        matches = equivalents[fold_name(key)] or equivalents[fold_name(key + image.suffix)]
        files.append(files_by_key.get(key) or (matches[0] if len(matches) == 1 else None))
    return files
