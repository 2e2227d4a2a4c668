"""`Assistant`: the Python interface for asking questions about images, without a Trainer."""

import json
import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

from PIL import Image
from pydantic import BaseModel

from detinfuse.config.memory_check import check_memory
from detinfuse.config.schema import Config
from detinfuse.config.sources import DEFAULT_RECIPE
from detinfuse.data.detections import Detections
from detinfuse.data.examples import Example, check_image_count
from detinfuse.data.images import ImageInfo, check_images, list_image_files, require_images, to_upright_rgb
from detinfuse.data.instructions import SHORT_ANSWER_INSTRUCTION, strip_instructions
from detinfuse.data.verified_images import ImageChangedError
from detinfuse.inference.config_loader import load_config, require_trained
from detinfuse.inference.datasets import CHARACTERS_PER_TOKEN, ESTIMATED_ANSWER_TOKENS, ESTIMATED_DETECTION_TOKENS
from detinfuse.inference.prediction import Prediction
from detinfuse.inference.predictor_factory import create_predictor
from detinfuse.inference.structured.question import StructuredQuestion, predict_structured_answers
from detinfuse.inference.structured.schemas import Schema, validate_schema
from detinfuse.models.packing import Packer
from detinfuse.models.prompts.prompt import Prompt
from detinfuse.models.prompts.prompt_builder import DetectionPromptBuilder
from detinfuse.utils import InputError
from detinfuse.utils.cache import DiskCache
from detinfuse.utils.console import ProgressBar
from detinfuse.utils.device import select_device
from detinfuse.utils.digests import hash_file
from detinfuse.utils.distributed import DistributedContext
from detinfuse.utils.garbage_collection import reduce_garbage_collection

DEFAULT_MAX_NEW_TOKENS = 256

# Maps a file name to its image, or to the error that makes the image unusable.
CheckedImages = dict[str, ImageInfo | InputError]
ImageSource = str | Path | Image.Image
SchemaSource = Schema | type[BaseModel]


@dataclass(frozen=True)
class Reply:
    """The answer to one question, with the detections and the evidence behind it.

    Args:
        detections: The detection text in the prompt, or "" if the base model answered without it.
        objects, texts: The object and OCR boxes above the threshold, on the first image if there are several.
        answered_by: The source of the answer: "boxes", "tuned model", "untouched model" (the base model, with the
            adapter disabled) or "vote". Without an arbiter it is "model".
        disagreement: If the boxes and the model disagree, the source that was not selected and its answer, such as
            "boxes: 7".
        confidence: The estimated probability that the answer is correct. None for an endpoint and the detector alone.
        evidence: The line of facts computed from the boxes for this question, as the selected source received it.
        is_truncated: Whether a local model's answer ended at the token limit.
        data: With a schema, the parsed answer. It is None if the answer is truncated.
        image_boxes: With several images, each one's boxes under the keys "objects" and "texts".
    """

    question: str
    answer: str
    detections: str
    objects: Detections
    texts: Detections
    answered_by: str
    disagreement: str
    confidence: float | None
    evidence: str
    is_truncated: bool = False
    data: Any = None
    image_boxes: Sequence[dict[str, Detections]] = ()


class ImageReplies(NamedTuple):
    """One image's replies. If the image could not be processed, `replies` is empty and `problem` is the error."""

    image: str
    replies: list[Reply]
    problem: str = ""


class _Request(NamedTuple):
    """The arguments of `ask` or `ask_many` that apply to every image. `examples` have no image."""

    questions: Sequence[str]
    examples: Sequence[Example]
    schema: Schema | None
    report_disagreement: bool


class Assistant:
    """A predictor with its detectors. Weights are loaded at the first question that needs them, and stay loaded."""

    @reduce_garbage_collection()
    def __init__(self, config: Config) -> None:
        require_trained(config)
        self.config = config
        self.device = select_device(config.trainer.get("accelerator"))
        check_memory(config, self.device, training=False)
        self.prompt_builder = DetectionPromptBuilder(config.detection, enabled=config.detection.in_testing)
        self.predictor = create_predictor(config, self.device, self.prompt_builder, keeps_prefixes=True)
        self._predictor_cache_key = self.predictor.get_cache_key()
        self.max_new_tokens = config.testing.max_new_tokens or DEFAULT_MAX_NEW_TOKENS

    @classmethod
    def from_recipe(cls, recipe: str | Path = DEFAULT_RECIPE, settings: Mapping[str, Any] | None = None) -> Self:
        """Create an assistant from a YAML file, or from the name of a shipped recipe.

        Args:
            settings: Overrides by dotted name, such as {"detection.objects.threshold": 0.5}.
        """
        return cls(load_config([recipe], None, settings))

    @classmethod
    def from_run(cls, directory: str | Path, settings: Mapping[str, Any] | None = None) -> Self:
        """Create an assistant from the directory of a trained run or an export. `settings` is as in `from_recipe`."""
        return cls(load_config([], directory, settings))

    @property
    def packer(self) -> Packer | None:
        return self.predictor.packer

    def load(self) -> None:
        """Load the detectors' and the model's weights now, so that the first question does not wait for them."""
        for detector in self.prompt_builder.detectors.values():
            detector.load(self.device)
        self.predictor.load_weights()

    def ask(
        self,
        image: ImageSource | Sequence[ImageSource],
        *questions: str,
        short: bool = False,
        detections: bool = True,
        system: str = "",
        history: Sequence[tuple[str, str]] = (),
        schema: SchemaSource | None = None,
        disagreement: bool = True,
    ) -> list[Reply]:
        """Answer each question about `image` independently of the others.

        Args:
            image: A path or a PIL image, or a list of up to `MAX_IMAGES` that each question is about together.
            short: Append the short-answer instruction to each question, as `fit` and `test` do for a table.
            detections: Whether the prompts include the detection text.
            system: The system text.
            history: The earlier (question, answer) pairs, to which each question is a follow-up.
            schema: A JSON schema or a pydantic model class, to which each answer is constrained.
            disagreement: Also run the model where the boxes answer alone, only to fill in `Reply.disagreement`.

        Returns:
            One reply per question, in order.
        """
        request = _Request(
            questions, _build_examples(questions, short, system, history), _load_schema(schema), disagreement
        )
        images = [image] if isinstance(image, str | os.PathLike | Image.Image) else list(image)
        check_image_count(len(images))
        with ExitStack() as stack:
            image_infos = [stack.enter_context(_open_image_info(source)) for source in images]
            examples = [example.replace_images(image_infos) for example in request.examples]
            prompts = self.build_prompts(examples, detections)
            predictions = self._predict_answers(prompts, request)
        if None in predictions:
            raise InputError(
                f"{predictions.count(None)} of {len(predictions)} requests failed at {self.config.model.endpoint.url}"
            )
        return self._build_replies(request, list(filter(None, predictions)), prompts)

    def ask_many(
        self,
        images: str | Path | Iterable[str | Path],
        *questions: str,
        short: bool = False,
        system: str = "",
        schema: SchemaSource | None = None,
        disagreement: bool = True,
    ) -> Iterator[ImageReplies]:
        """Answer the same questions about each image. Answers are cached on disk, so a repeated call resumes.

        Args:
            images: Image files, and directories of image files.
            short, system, schema, disagreement: As in `ask`.

        Yields:
            Each image's replies, in the order of `images`.
        """
        names = _list_image_names(images)
        request = _Request(questions, _build_examples(questions, short, system), _load_schema(schema), disagreement)
        images_by_path = check_images(str(Path(name).absolute()) for name in names)
        images_by_name = {name: images_by_path[str(Path(name).absolute())] for name in names}
        cache_key = [
            self._predictor_cache_key,
            self.prompt_builder.get_cache_key(),
            # Without `extra_images`, which is empty.
            [example[:-1] for example in request.examples],
            # As text, since the order of a schema's fields affects the answer.
            json.dumps(request.schema),
            disagreement,
            self.max_new_tokens,
            Prediction._fields,
        ]
        cache = DiskCache("answers", cache_key)
        has_failed_request = False
        answered_digests = set()
        with ProgressBar("Answering", len(names)) as progress_bar:
            for batch in self._iter_batches(images_by_name, request.examples):
                for name, image_info, replies in self._answer_batch(batch, request, cache):
                    progress_bar.advance()
                    if isinstance(image_info, InputError):
                        yield ImageReplies(name, [], str(image_info))
                    elif replies:
                        answered_digests.add(image_info.digest)
                        yield ImageReplies(name, replies)
                    else:
                        has_failed_request = True
                        yield ImageReplies(name, [], f"{name}: a request failed")
        # The model behind an endpoint can change under the same name, so its answers are cached only for resuming.
        if self.config.model.endpoint.url and not has_failed_request:
            for digest in answered_digests:
                cache.remove(digest)

    def build_prompts(self, examples: Sequence[Example], detections: bool = True) -> list[Prompt]:
        """Run the detectors on the images that are not cached, and return one prompt per example.

        Args:
            detections: If False, no detector runs and the prompts have no detection text.
        """
        prompt_builder = self.prompt_builder
        if not detections:
            prompt_builder = DetectionPromptBuilder(self.config.detection, enabled=False)
        prompt_builder.populate_cache(examples, DistributedContext(self.device), keep_loaded=True)
        return prompt_builder.build_prompts(examples)

    def build_structured_question(self, prompt: Prompt, schema: Schema) -> StructuredQuestion:
        """Return the prompts with which `prompt` is answered under `schema`, a result of `validate_schema`."""
        return StructuredQuestion(prompt, schema, self.prompt_builder, self.build_prompts)

    def truncate_prompt(self, prompt: Prompt) -> Prompt:
        """Return `prompt` with its detection text truncated to the local model's token limits, if there is one."""
        return self.packer.encode_prompt(prompt).prompt if self.packer else prompt

    def check_image_size(self, image_info: ImageInfo | InputError) -> ImageInfo | InputError:
        """Return `image_info`, or the error with which the model's processor rejects its size."""
        if self.packer and isinstance(image_info, ImageInfo):
            try:
                self.packer.count_image_tokens(image_info)
            except InputError as error:
                return error
        return image_info

    def find_single_image_reason(self) -> str:
        """Return why a conversation cannot have several images, or "" if it can."""
        if self.prompt_builder.detectors and self.config.detection.feeding != "text":
            return f"detection.feeding is {self.config.detection.feeding}"
        if self.packer and not self.packer.encoder.template.next_image:
            return "the model's chat template supports no more"
        return ""

    def estimate_token_count(self, examples: Sequence[Example]) -> int:
        """Estimate the tokens of `examples` and their answers, for batching. Shared images are counted once."""
        image_infos = [image for images in {example.images for example in examples} for image in images]
        token_count = len(image_infos) * ESTIMATED_DETECTION_TOKENS
        if self.packer:
            token_count += self.packer.count_image_tokens(*image_infos)
        for example in examples:
            token_count += sum(map(len, example.turns)) // CHARACTERS_PER_TOKEN + ESTIMATED_ANSWER_TOKENS
        return token_count

    def _iter_batches(self, images: CheckedImages, examples: Sequence[Example]) -> Iterator[CheckedImages]:
        """Split `images` into batches of at most `testing.batch_tokens`, or of one image."""
        batch: CheckedImages = {}
        batch_token_count = 0
        for name, checked_image in images.items():
            image_info = self.check_image_size(checked_image)
            token_count = 0
            if isinstance(image_info, ImageInfo):
                token_count = self.estimate_token_count(_set_image(examples, image_info))
            if batch and batch_token_count + token_count > self.config.testing.batch_tokens:
                yield batch
                batch = {}
                batch_token_count = 0
            batch[name] = image_info
            batch_token_count += token_count
        if batch:
            yield batch

    def _answer_batch(
        self, batch: CheckedImages, request: _Request, cache: DiskCache, retry: bool = True
    ) -> list[tuple[str, ImageInfo | InputError, list[Reply]]]:
        """Return each file name with its image or error, and its replies.

        Args:
            retry: If a file changed since it was hashed, hash each image again and answer it in a separate batch.
        """
        image_infos = [image_info for image_info in batch.values() if isinstance(image_info, ImageInfo)]
        try:
            replies = self._answer_images(image_infos, request, cache)
        except ImageChangedError as error:
            if not retry:
                return [(name, error, []) for name in batch]
            results = []
            for name in batch:
                [image_info] = check_images([str(Path(name).absolute())]).values()
                single_image = {name: self.check_image_size(image_info)}
                results += self._answer_batch(single_image, request, cache, retry=False)
            return results
        return [
            (name, image_info, replies.get(image_info.digest, []) if isinstance(image_info, ImageInfo) else [])
            for name, image_info in batch.items()
        ]

    def _answer_images(
        self, image_infos: list[ImageInfo], request: _Request, cache: DiskCache
    ) -> dict[str, list[Reply]]:
        """Return the replies by image digest, from `cache` if possible. An image with a failed request is omitted."""
        examples = request.examples
        images_by_digest = {image_info.digest: image_info for image_info in image_infos}
        all_examples = [example for image in images_by_digest.values() for example in _set_image(examples, image)]
        all_prompts = iter(self.build_prompts(all_examples))
        prompts = {digest: [next(all_prompts) for _ in examples] for digest in images_by_digest}

        predictions = {}
        for digest in images_by_digest:
            if content := cache.get(digest):
                predictions[digest] = list(map(Prediction._make, json.loads(content)))

        pending_digests = [digest for digest in images_by_digest if digest not in predictions]
        if pending_digests:
            pending_prompts = [prompt for digest in pending_digests for prompt in prompts[digest]]
            new_predictions = iter(self._predict_answers(pending_prompts, request))
            # Weights load lazily, so once their files change, these answers can be those of either version.
            is_cacheable = self.predictor.get_cache_key() == self._predictor_cache_key
            for digest in pending_digests:
                image_predictions = [next(new_predictions) for _ in examples]
                if None in image_predictions:
                    continue
                predictions[digest] = list(filter(None, image_predictions))
                if is_cacheable:
                    cache.put(digest, json.dumps(image_predictions).encode())
        return {digest: self._build_replies(request, predictions[digest], prompts[digest]) for digest in predictions}

    def _predict_answers(self, prompts: Sequence[Prompt], request: _Request) -> Sequence[Prediction | None]:
        if request.schema is None:
            return self.predictor.predict(prompts, self.max_new_tokens, request.report_disagreement)
        questions = [self.build_structured_question(prompt, request.schema) for prompt in prompts]
        return predict_structured_answers(self.predictor, questions, self.max_new_tokens)

    def _build_replies(
        self, request: _Request, predictions: Sequence[Prediction], prompts: Iterable[Prompt]
    ) -> list[Reply]:
        replies = []
        truncated_prompts = map(self.truncate_prompt, prompts)
        for question, prediction, prompt in zip(request.questions, predictions, truncated_prompts, strict=True):
            has_data = request.schema is not None and not prediction.is_truncated
            boxes = prompt.get_boxes()
            reply = Reply(
                question,
                prediction.text,
                detections=prompt.detection_text if prediction.has_detections else "",
                objects=boxes["objects"],
                texts=boxes["texts"],
                image_boxes=[image_prompt.get_boxes() for image_prompt in prompt.image_prompts],
                is_truncated=prediction.is_truncated,
                data=json.loads(prediction.text) if has_data else None,
                **prediction.as_record(),
            )
            replies.append(reply)
        return replies


def _load_schema(schema: SchemaSource | None) -> Schema | None:
    if isinstance(schema, type) and issubclass(schema, BaseModel):
        return validate_schema(schema.model_json_schema())
    return None if schema is None else validate_schema(schema)


def _list_image_names(images: str | Path | Iterable[str | Path]) -> list[str]:
    """Expand the directories in `images`, and return the distinct file names in order."""
    paths = [images] if isinstance(images, str | Path) else images
    names: list[str] = []
    for path in paths:
        names += list_image_files(os.path.expanduser(path))  # noqa: PTH111
    return list(dict.fromkeys(names))


def _build_examples(
    questions: Sequence[str], short: bool, system: str, history: Sequence[tuple[str, str]] = ()
) -> list[Example]:
    """Return an example for each question, without an image."""
    if not questions or not all(question.strip() for question in questions):
        raise InputError("A question is empty or missing. Pass at least one question, and none that is blank")
    if any(isinstance(pair, str) or len(pair) != 2 for pair in history):
        raise InputError("history must be a list of (question, answer) pairs")
    suffix = f"\n{SHORT_ANSWER_INSTRUCTION}" if short else ""
    earlier_turns = [turn for question, answer in history for turn in (question + suffix, answer)]
    examples = []
    for question_number, question in enumerate(questions, 1):
        turns = (*earlier_turns, question + suffix)
        question_text = strip_instructions("\n".join(turns[::2]))
        examples.append(Example(None, turns, question_text, f"question {question_number}", system))
    return examples


def _set_image(examples: Iterable[Example], image_info: ImageInfo) -> list[Example]:
    return [example._replace(image=image_info) for example in examples]


@contextmanager
def _open_image_info(image: ImageSource) -> Iterator[ImageInfo]:
    """Yield the `ImageInfo` of `image`. A PIL image is saved to a temporary file, whose hash is its cache key."""
    if not isinstance(image, Image.Image):
        yield require_images([image])[0]
        return
    with tempfile.TemporaryDirectory() as directory:
        rgb_image = to_upright_rgb(image)
        path = f"{directory}/image.ppm"
        rgb_image.save(path)
        yield ImageInfo(path, hash_file(path), *rgb_image.size)
