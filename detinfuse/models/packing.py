"""Packing prompts into batches of prefix trees, each with its images."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from detinfuse.backends.feature_cache import FeatureCache
from detinfuse.config.schema import Config
from detinfuse.data.examples import Example
from detinfuse.data.images import ImageInfo
from detinfuse.data.verified_images import load_verified_image
from detinfuse.models.bin_packing import pack_first_fit_decreasing
from detinfuse.models.detection_projectors import count_vector_tokens
from detinfuse.models.families.base import ModelFamily
from detinfuse.models.prefix_tree import build_prefix_tree, partition_sequences
from detinfuse.models.prompts.encoding import PromptEncoder, TokenizedPrompt
from detinfuse.models.prompts.guarded_tokenizer import IMAGE_SLOT
from detinfuse.models.prompts.prompt import CachedEncoding, Prompt
from detinfuse.models.prompts.templates import PromptTemplate
from detinfuse.utils import InputError

# An upper bound on the tokens that a template adds to a question.
MAX_TEMPLATE_TOKENS = 128
# A tree's mask is quadratic in its size, so an image with very many questions gets several trees.
MAX_TREE_TOKENS = 4096


class PackedSequence(NamedTuple):
    """One prefix tree of conversations about the same images.

    Attributes:
        input_ids, subtree_ends: Shape (tokens,), as in `PrefixTree`.
        position_ids: Shape (axes, tokens).
        logit_indices: The tokens whose logits are needed: each one before a label, or each prompt's last token.
        labels: In training, the target token ID for each of `logit_indices`.
        features: For each image, its cached features, or None.
        pixels: The preprocessed images whose features are not cached.
        vectors: By kind of detection, the input of its detection projector.
        image_digest: The conversations' `Example.images_key`.
        bidirectional_ranges: The tokens of each range all attend to each other, as an image's do in Gemma.
        processor_inputs: On the plain path, the other outputs of the model's processor.
        has_branches: False if the tree is known to be one sequence. Reading `subtree_ends` would wait for a GPU.
    """

    input_ids: Tensor
    subtree_ends: Tensor
    position_ids: Tensor
    logit_indices: Tensor
    labels: Tensor
    features: Sequence[Tensor | None] = ()
    pixels: Sequence[Tensor] = ()
    vectors: Mapping[str, Tensor] = {}
    image_digest: str = ""
    bidirectional_ranges: tuple[range, ...] = ()
    processor_inputs: Mapping[str, Any] = {}
    has_branches: bool = True


class TrainingBatch(NamedTuple):
    """One rank's part of an optimizer step."""

    prompts: list[Prompt]
    micro_batches: list[list[PackedSequence]]


class GenerationBatch(NamedTuple):
    """Prompts to answer.

    Attributes:
        answer_indices: Each prompt's index in the concatenated `logit_indices`. Identical prompts share an index.
        max_tokens: The approximate number of tokens to decode together, including padding.
        dataset_index: In a test, the benchmark that the prompts are from.
        question_indices: In a test, each prompt's index among that benchmark's questions.
    """

    prompts: list[Prompt]
    max_new_tokens: int
    sequences: Sequence[PackedSequence] = ()
    answer_indices: Sequence[int] = ()
    max_tokens: int = 0
    dataset_index: int = 0
    question_indices: Sequence[int] = ()


class Packer:
    """Tokenizes prompts and packs them into batches. It holds no weights, so it can run in data loader workers.

    Args:
        template: Overrides the family's template.
    """

    def __init__(
        self, family: ModelFamily, config: Config, feature_cache: FeatureCache, template: PromptTemplate | None = None
    ) -> None:
        self.family = family
        self.feature_cache = feature_cache
        self.feeding = config.detection.feeding
        self.batch_tokens = config.testing.batch_tokens
        template = template or family.template
        self.encoder = PromptEncoder(
            family.tokenizer,
            template,
            family.model_config.max_length,
            config.detection.max_tokens,
            family.short_instruction,
        )
        # By value, since a prompt can be tokenized in a loader worker and answered in the main process.
        self._encoding_key = repr((family.model_config, template, self.feeding, config.detection.max_tokens))

    def count_image_tokens(self, *images: ImageInfo | None) -> int:
        return sum(self.family.count_image_tokens(image) for image in images if image)

    def encode_prompt(self, prompt: Prompt) -> TokenizedPrompt:
        """Tokenize `prompt` within the length limits, or reuse the result in its `encoding_cache`.

        The returned arrays are shared with that cache, and must not be modified.
        """
        cache = {} if prompt.encoding_cache is None else prompt.encoding_cache
        key = (self._encoding_key, prompt.get_content_key())
        if key in cache:
            input_ids, loss_mask, sentences, evidence, token_counts = cache[key]
            fitted_prompt = prompt._replace(sentences=sentences, evidence=evidence, token_counts=token_counts)
            return TokenizedPrompt(input_ids, loss_mask, fitted_prompt)

        images = prompt.example.images
        vector_token_count = sum(count_vector_tokens(self.feeding, len(vectors)) for vectors in prompt.vectors.values())
        encoded = self.encoder.encode_prompt(prompt, list(map(self.count_image_tokens, images)), vector_token_count)
        input_ids, loss_mask, fitted_prompt = encoded
        if images:
            input_ids[input_ids == IMAGE_SLOT] = np.concatenate(list(map(self.family.get_image_token_ids, images)))
        cache[key] = CachedEncoding(
            input_ids, loss_mask, fitted_prompt.sentences, fitted_prompt.evidence, fitted_prompt.token_counts
        )
        # A prompt that was shortened to fit has the same tokens as its original.
        cache[self._encoding_key, fitted_prompt.get_content_key()] = cache[key]
        return encoded

    def find_length_error(self, example: Example) -> InputError | None:
        """Return the error that tokenizing `example` raises even without detections. Most need no tokenizing."""
        first_turn = f"{example.system}\n{example.turns[0]}"
        # A token covers at least one byte.
        max_text_tokens = MAX_TEMPLATE_TOKENS + len(first_turn.encode(errors="replace"))
        if example.extra_images or max_text_tokens + self.count_image_tokens(example.image) >= self.encoder.max_length:
            try:
                self.encode_prompt(Prompt(example, {}, {}, {}))
            except InputError as error:
                return error
        return None

    def build_training_batch(self, groups: Iterable[Sequence[Prompt]], max_tokens: int) -> TrainingBatch:
        """Pack prompts into micro-batches of at most `max_tokens`. A longer sequence is a micro-batch by itself.

        Args:
            groups: The prompts of a group that have the same images share trees, and must have the same detections.
        """
        prompts = []
        sequences = []
        for group in groups:
            encoded_prompts = [self.encode_prompt(prompt) for prompt in group]
            prompts += [encoded.prompt for encoded in encoded_prompts]
            for indices in _group_by_images(group):
                trees = self._pack_trees(
                    [encoded_prompts[index] for index in indices], min(max_tokens, MAX_TREE_TOKENS)
                )
                sequences += [sequence for sequence, _ in trees]
        bins = pack_first_fit_decreasing([len(sequence.input_ids) for sequence in sequences], max_tokens)
        return TrainingBatch(prompts, [[sequences[index] for index in indices] for indices in bins])

    def build_generation_batch(self, prompts: Sequence[Prompt], max_new_tokens: int) -> GenerationBatch:
        """Pack prompts into trees, by image."""
        encoded_prompts = []
        for prompt in prompts:
            encoded = self.encode_prompt(prompt)
            # A conversation's earlier answers are part of its prompt, not labels.
            encoded_prompts.append(encoded._replace(loss_mask=np.zeros_like(encoded.loss_mask)))

        sequences = []
        answer_indices = [0] * len(prompts)
        branch_count = 0
        for prompt_indices in _group_by_images(prompts):
            trees = self._pack_trees([encoded_prompts[index] for index in prompt_indices], MAX_TREE_TOKENS)
            for sequence, member_indices in trees:
                logit_indices, branch_offsets = sequence.logit_indices.unique(return_inverse=True)
                for member_index, branch_offset in zip(member_indices, branch_offsets.tolist(), strict=True):
                    answer_indices[prompt_indices[member_index]] = branch_count + branch_offset
                sequences.append(sequence._replace(logit_indices=logit_indices))
                branch_count += len(logit_indices)
        fitted_prompts = [encoded.prompt for encoded in encoded_prompts]
        return GenerationBatch(fitted_prompts, max_new_tokens, sequences, answer_indices, self.batch_tokens)

    def _pack_trees(
        self, encoded_prompts: Sequence[TokenizedPrompt], max_tokens: int
    ) -> Iterator[tuple[PackedSequence, list[int]]]:
        """Yield the trees of conversations on the same images, each with its members' indices in `encoded_prompts`."""
        first_prompt = encoded_prompts[0].prompt
        images = first_prompt.example.images
        features, pixels = self._load_image_inputs(images)
        vectors = {kind: torch.from_numpy(values) for kind, values in first_prompt.vectors.items()}
        all_input_ids, all_logit_indices, all_labels = zip(*map(shift_labels, encoded_prompts), strict=True)
        for member_indices in partition_sequences(all_input_ids, max_tokens):
            tree = build_prefix_tree([all_input_ids[index] for index in member_indices])
            positions = [self.family.compute_position_ids(all_input_ids[index], images) for index in member_indices]
            position_ids = np.empty((len(positions[0]), len(tree.input_ids)), dtype=np.int64)
            position_ids[:, np.concatenate(tree.paths)] = np.concatenate(positions, axis=1)
            paths = zip(member_indices, tree.paths, strict=True)
            logit_indices = np.concatenate([path[all_logit_indices[index]] for index, path in paths])
            bidirectional_ranges: tuple[range, ...] = ()
            if self.family.has_bidirectional_image_attention:
                bidirectional_ranges = self.family.find_image_ranges(tree.input_ids, images)
            sequence = PackedSequence(
                input_ids=torch.from_numpy(tree.input_ids),
                subtree_ends=torch.from_numpy(tree.subtree_ends),
                position_ids=torch.from_numpy(position_ids),
                logit_indices=torch.from_numpy(logit_indices),
                labels=torch.from_numpy(np.concatenate([all_labels[index] for index in member_indices])),
                features=features,
                pixels=pixels,
                vectors=vectors,
                image_digest=first_prompt.example.images_key,
                bidirectional_ranges=bidirectional_ranges,
                has_branches=bool(tree.subtree_ends.min() < len(tree.input_ids)),
            )
            yield sequence, member_indices

    def _load_image_inputs(self, images: Sequence[ImageInfo]) -> tuple[list[Tensor | None], list[Tensor]]:
        """Return the `features` and the `pixels` of a `PackedSequence`."""
        features: list[Tensor | None] = []
        pixels = []
        for image in images:
            if cached_features := self.feature_cache.get_features(image):
                features.append(cached_features["features"])
            else:
                features.append(None)
                pixels.append(self.family.preprocess_image(load_verified_image(image)))
        return features, pixels


def _group_by_images(prompts: Sequence[Prompt]) -> Iterable[list[int]]:
    """Return the indices of `prompts`, in groups that have the same images in the same order."""
    indices_by_key = defaultdict(list)
    for index, prompt in enumerate(prompts):
        indices_by_key[prompt.example.images_key].append(index)
    return indices_by_key.values()


def shift_labels(encoded: TokenizedPrompt) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the input IDs, the logit indices and the labels for next-token prediction.

    The last label is not an input. Without labels, the only logit index is that of the last token.
    """
    label_indices = np.flatnonzero(encoded.loss_mask)
    labels = encoded.input_ids[label_indices]
    if len(label_indices) == 0:
        return encoded.input_ids, np.array([len(encoded.input_ids) - 1]), labels
    return encoded.input_ids[: label_indices[-1]], label_indices - 1, labels
