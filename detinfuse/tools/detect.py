"""The `detect` command: run the detectors without a vision-language model, and draw or save their boxes."""

import dataclasses
import io
import os
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path

from detinfuse.config.schema import Config
from detinfuse.config.training import TrainingConfig
from detinfuse.data.annotations.writing import AnnotationWriter, select_writer
from detinfuse.data.detections import Detections
from detinfuse.data.drawing import draw_detections
from detinfuse.data.examples import Example
from detinfuse.data.images import ImageInfo, list_image_files, require_images
from detinfuse.data.tables.reading import is_table
from detinfuse.data.verified_images import load_verified_image
from detinfuse.datamodules.conversation_dataset import ConversationDataset
from detinfuse.models.prompts.known_classes import load_known_classes
from detinfuse.models.prompts.prompt import Prompt
from detinfuse.models.prompts.prompt_builder import DetectionPromptBuilder
from detinfuse.utils import InputError
from detinfuse.utils.device import select_device
from detinfuse.utils.distributed import DistributedContext
from detinfuse.utils.outputs import check_overwrite_allowed, write_output

# This JPEG comment identifies a drawing as a file that `detect` may overwrite.
JPEG_COMMENT = b"Drawn by detinfuse"
DRAWING_SIGNATURE = b".*" + JPEG_COMMENT
# Leaves space for the suffix within the usual file name limit of 255.
MAX_STEM_LENGTH = 200


def detect_images(
    config: Config,
    paths: Sequence[str],
    question: str = "",
    drawing_directory: Path | None = None,
    output_path: Path | None = None,
    output_format: str | None = None,
) -> Iterator[tuple[str, Prompt]]:
    """Populate the detection cache, and yield each image's path with its prompt.

    Under torchrun, each rank processes and yields only its shard of the images.

    Args:
        paths: Image files, directories of images, and training data files.
        question: The question for the images that are not from a training data file. It determines the evidence and
            an open-set detector's phrases.
        drawing_directory: If set, a copy of each image with its boxes is saved there.
        output_path: If set, the object detector's boxes are saved there as annotations.
        output_format: A key of `WRITERS`. None selects it by the suffix of `output_path`.
    """
    prompt_builder = DetectionPromptBuilder(config.detection)
    if not prompt_builder.detectors:
        raise InputError("The config has no detector. Set detection.objects or detection.texts")
    if output_path and "objects" not in prompt_builder.detectors:
        raise InputError("--out saves the boxes of an object detector, but detection.objects is null")
    if output_path and int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise InputError("--out needs a single process. Run torchrun without it to fill the cache, and then add it")
    if config.detection.evidence:
        prompt_builder.known_classes = load_known_classes(config, prompt_builder)

    data_paths = [path for path in paths if is_table(Path(path))]
    examples = _build_image_examples([path for path in paths if path not in data_paths], question)
    if data_paths:
        examples += _read_training_examples(data_paths, config, prompt_builder)
    needs_question = any(cached.detector.phrases("") == () for cached in prompt_builder.detectors.values())
    if needs_question and not any(example.question_text for _, example in examples):
        raise InputError("An open-set detector needs --question, or --detection.objects.init_args.classes '[a, b]'")

    writer = None
    if output_path:
        writer_class = select_writer(output_path, output_format)
        writer = writer_class(output_path, [example.image for _, example in examples if example.image])
    # Assigned before sharding, so that two ranks never select the same file name.
    drawing_paths = {}
    if drawing_directory:
        drawing_paths = _assign_drawing_paths([image_path for image_path, _ in examples], drawing_directory)
    # Ranks do not communicate here, so each one uses a single-process context on its device.
    context = DistributedContext()
    if "LOCAL_RANK" in os.environ:
        examples = examples[int(os.environ["RANK"]) :: int(os.environ["WORLD_SIZE"])]
        context = DistributedContext(select_device().replace("cuda", f"cuda:{os.environ['LOCAL_RANK']}"))

    prompt_builder.populate_cache((example for _, example in examples), context._replace(worker_count=config.workers))
    if writer:
        _save_annotations(writer, prompt_builder, [example for _, example in examples])
    classes = next(iter(prompt_builder.detectors.values())).labels
    for image_path, example in examples:
        [prompt] = prompt_builder.build_prompts([example])
        if drawing_paths and example.image:
            _save_drawing(example.image, prompt.detections.values(), classes, drawing_paths[image_path])
        yield image_path, prompt


def _build_image_examples(paths: Sequence[str], question: str) -> list[tuple[str, Example]]:
    """Return the path and a one-question example for each image file in `paths`, with directories expanded."""
    image_paths = [image_path for path in paths for image_path in list_image_files(path)]
    return [
        (image_path, Example(image, (question,), question))
        for image_path, image in zip(image_paths, require_images(image_paths), strict=True)
    ]


def _read_training_examples(
    data_paths: list[str], config: Config, prompt_builder: DetectionPromptBuilder
) -> list[tuple[str, Example]]:
    """Return the path and one example for each distinct image, or each image and phrase set of an open-set detector."""
    training_config = dataclasses.replace(config.training or TrainingConfig(), data=data_paths)
    examples_by_key = {
        prompt_builder.get_detection_key(example): (example.image.path, example._replace(turns=()))
        for conversation in ConversationDataset(training_config, config.testing)
        for example in conversation.split_by_image()
        if example.image
    }
    return list(examples_by_key.values())


def _save_annotations(
    writer: AnnotationWriter, prompt_builder: DetectionPromptBuilder, examples: list[Example]
) -> None:
    """Write the boxes above the threshold. An image with several sets of phrases gets the distinct boxes of all."""
    detector = prompt_builder.detectors["objects"]
    scores_by_image: dict[ImageInfo, dict[tuple[str, tuple[float, ...]], float]] = {}
    for example in examples:
        if not example.image:
            continue
        unfiltered = detector.get_unfiltered_detections(example.image, example.question_text)
        detections = unfiltered.filter_by_score(detector.threshold)
        scores = scores_by_image.setdefault(example.image, {})
        for label, box, score in zip(detections.labels, detections.boxes.tolist(), detections.scores, strict=True):
            scores.setdefault((label, tuple(box)), float(score))
    writer.write_boxes(
        {
            image: Detections([label for label, _ in scores], list(scores.values()), [box for _, box in scores])
            for image, scores in scores_by_image.items()
        }
    )


def _assign_drawing_paths(image_paths: Sequence[str], directory: Path) -> dict[str, Path]:
    """Return a unique output path for each image. A numeric suffix avoids collisions with drawings and input images."""
    drawing_paths = {}
    # Case-folded, for case-insensitive file systems.
    reserved_paths = {str(Path(image_path).resolve()).casefold() for image_path in image_paths}
    for image_path in dict.fromkeys(image_paths):
        stem = f"{Path(image_path).stem[:MAX_STEM_LENGTH]}.boxes"
        drawing_path = (directory / f"{stem}.jpg").resolve()
        suffix_number = 1
        while str(drawing_path).casefold() in reserved_paths:
            suffix_number += 1
            drawing_path = (directory / f"{stem}{suffix_number}.jpg").resolve()
        reserved_paths.add(str(drawing_path).casefold())
        check_overwrite_allowed(drawing_path, DRAWING_SIGNATURE)
        drawing_paths[image_path] = drawing_path
    return drawing_paths


def _save_drawing(
    image: ImageInfo, detections: Iterable[Detections], classes: Collection[str], output_path: Path
) -> None:
    buffer = io.BytesIO()
    drawing = draw_detections(load_verified_image(image), detections, classes=classes)
    drawing.save(buffer, "JPEG", quality=92, comment=JPEG_COMMENT)
    write_output(output_path, buffer.getvalue(), DRAWING_SIGNATURE)
