"""Creating the initial descriptors, and updating them from the statistics that training collects."""

from collections.abc import Mapping, Sequence

from torch import Tensor

from detinfuse.config.dvdet import DvdetConfig
from detinfuse.detection.dvdet.descriptor_bank import DescriptorBank, TextEmbedder
from detinfuse.detection.dvdet.descriptor_files import read_descriptors
from detinfuse.detection.dvdet.descriptor_gain import BoxFeatures, DescriptorFilter
from detinfuse.detection.dvdet.descriptor_generator import (
    DescriptorGenerator,
    DescriptorRequest,
    build_contrast_request,
    build_extension_request,
    build_initial_request,
    build_subtype_request,
    format_subtype,
    normalize_descriptor,
)

# With fewer misclassified training boxes, a class has too little to gain for the cost of its requests.
MIN_ERRORS_PER_CLASS = 5


def get_initial_descriptors(classes: Sequence[str], config: DvdetConfig, device: str) -> Mapping[str, Sequence[str]]:
    """Read the descriptors of `classes` from `config.descriptors`, or generate them on `device` if it is not set."""
    if not (config.top_n and classes):
        return {}
    if config.descriptors:
        return read_descriptors(config.descriptors, classes)
    generator = DescriptorGenerator(config.language_model, device)
    descriptors = generator.generate_descriptors([build_initial_request(name) for name in classes])
    return dict(zip(classes, descriptors, strict=True))


def update_descriptor_bank(
    bank: DescriptorBank,
    usage_counts: Tensor,
    confusion_matrix: Tensor,
    generator: DescriptorGenerator,
    embed_texts: TextEmbedder,
    config: DvdetConfig,
    boxes: BoxFeatures | None = None,
) -> DescriptorBank:
    """Replace each class's rarely selected descriptors with generated ones.

    A class keeps its `config.keep` most often selected descriptors. It is unchanged if it has no entry in
    `confusion_matrix`, or if the generator returns no new descriptor for it.

    Args:
        usage_counts: Shape (descriptors,): how often training selected each descriptor.
        confusion_matrix: Shape (base classes, base classes), indexed by true class and then predicted class.
        boxes: If set, only classes with `MIN_ERRORS_PER_CLASS` misclassified boxes are updated, their subtypes are
            requested too, and a new descriptor must lower the loss of the boxes by `config.min_gain`.
    """
    descriptor_filter = DescriptorFilter(bank, boxes, len(confusion_matrix), config) if boxes else None
    error_counts = descriptor_filter.count_errors() if descriptor_filter else None
    usage_by_index = usage_counts.tolist()
    kept_indices: dict[int, list[int]] = {}
    requests: list[tuple[int, DescriptorRequest]] = []
    for class_id, prediction_counts in enumerate(confusion_matrix.tolist()):
        if not sum(prediction_counts) or (error_counts is not None and error_counts[class_id] < MIN_ERRORS_PER_CLASS):
            continue
        indices_by_usage = sorted(bank.indices_by_class[class_id], key=lambda index: -usage_by_index[index])
        # The lists in a request are sorted, so that runs with similar counts share their cached replies.
        kept_indices[class_id] = sorted(indices_by_usage[: config.keep])
        class_name = bank.classes[class_id]
        if descriptor_filter:
            requests.append((class_id, build_subtype_request(class_name)))
        if kept_texts := [bank.texts[index] for index in kept_indices[class_id]]:
            requests.append((class_id, build_extension_request(class_name, kept_texts)))
        else:
            requests.append((class_id, build_initial_request(class_name)))
        if confused_ids := _rank_confused_classes(class_id, prediction_counts)[: config.confusing_classes]:
            confused_classes = [bank.classes[confused_id] for confused_id in sorted(confused_ids)]
            requests.append((class_id, build_contrast_request(class_name, confused_classes)))

    class_name_keys = set(map(normalize_descriptor, bank.classes))
    new_texts: dict[int, list[str]] = {}
    replies = generator.generate_descriptors([request for _, request in requests])
    for (class_id, request), phrases in zip(requests, replies, strict=True):
        lists_subtypes = request == build_subtype_request(bank.classes[class_id])
        texts = map(format_subtype, phrases) if lists_subtypes else phrases
        # A reply often repeats the class names and the kept descriptors from its prompt.
        known_texts = [bank.texts[index] for index in kept_indices[class_id]] + new_texts.get(class_id, [])
        known_keys = class_name_keys.union(map(normalize_descriptor, known_texts))
        text_by_key = {normalize_descriptor(text): text for text in texts}
        if unseen_texts := [text for key, text in text_by_key.items() if key not in known_keys]:
            new_texts.setdefault(class_id, []).extend(unseen_texts)
    if descriptor_filter:
        new_texts = descriptor_filter.select_candidates(new_texts, kept_indices, embed_texts)

    indices = [
        index
        for index, class_id in enumerate(bank.class_ids)
        if class_id not in new_texts or index in kept_indices[class_id]
    ]
    new_descriptors = {bank.classes[class_id]: texts for class_id, texts in new_texts.items()}
    return bank.keep_descriptors(indices).add_descriptors(new_descriptors, embed_texts, config)


def _rank_confused_classes(class_id: int, prediction_counts: Sequence[int]) -> list[int]:
    """Return the ids of the other classes that were predicted for `class_id`, by descending count."""
    confused_ids = [other_id for other_id, count in enumerate(prediction_counts) if count and other_id != class_id]
    return sorted(confused_ids, key=lambda other_id: -prediction_counts[other_id])
