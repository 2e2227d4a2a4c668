"""Filtering generated descriptors by how much they lower the classification loss of the training boxes."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from torch import Tensor
from torch.nn.functional import cross_entropy

from detinfuse.config.dvdet import DvdetConfig
from detinfuse.detection.dvdet.descriptor_bank import DescriptorBank, TextEmbedder, format_descriptor_prompt


class BoxFeatures(NamedTuple):
    """The n proposals that match a training box.

    Args:
        features: Unit vectors after the context prompt, shape (n, embedding_size).
        shift, scale: As in `Regions`, shape (n, 1).
        class_ids: The ground-truth classes, shape (n,).
    """

    features: Tensor
    shift: Tensor
    scale: Tensor
    class_ids: Tensor


class DescriptorFilter:
    """Selects candidates greedily, one class at a time.

    Args:
        base_class_count: The loss covers this many classes at the start of `bank`.
    """

    def __init__(self, bank: DescriptorBank, boxes: BoxFeatures, base_class_count: int, config: DvdetConfig) -> None:
        assert config.min_gain is not None
        self._bank = bank
        self._boxes = boxes
        self._config = config
        self._min_gain = config.min_gain
        self._logits = self._compute_logits(bank)[:, :base_class_count]

    def _compute_logits(self, bank: DescriptorBank) -> Tensor:
        selection = bank.select_descriptors(self._boxes.features, self._config.top_n, self._config.name_weight)
        return (selection.similarities + self._boxes.shift) * self._boxes.scale / self._config.temperature

    def _compute_loss(self, logits: Tensor) -> float:
        return cross_entropy(logits, self._boxes.class_ids, reduction="sum").item()

    def _replace_class_logits(self, class_id: int, class_bank: DescriptorBank) -> Tensor:
        """Return the current logits, with those of `class_id` computed from `class_bank`, which has only that class."""
        logits = self._logits.clone()
        logits[:, class_id] = self._compute_logits(class_bank)[:, 0]
        return logits

    def count_errors(self) -> Counter[int]:
        """Return the number of misclassified boxes by ground-truth class id."""
        class_ids = self._boxes.class_ids
        return Counter(class_ids[self._logits.argmax(1) != class_ids].tolist())

    def select_candidates(
        self,
        candidates: Mapping[int, Sequence[str]],
        kept_indices: Mapping[int, Sequence[int]],
        embed_texts: TextEmbedder,
    ) -> dict[int, list[str]]:
        """Return the candidates of each class id that each lower the summed loss by more than `config.min_gain`.

        A class is omitted unless its selected candidates and `kept_indices` beat its current descriptors by as much.
        """
        prompts = [
            format_descriptor_prompt(self._bank.classes[class_id], text)
            for class_id, texts in candidates.items()
            for text in texts
        ]
        if not prompts:
            return {}
        embeddings = embed_texts(prompts)
        index_by_prompt = {prompt: index for index, prompt in enumerate(prompts)}

        def get_embeddings(texts: Sequence[str]) -> Tensor:
            return embeddings[[index_by_prompt[text] for text in texts]]

        selected_texts = {}
        for class_id, texts in candidates.items():
            name = self._bank.classes[class_id]
            class_bank = self._bank.keep_descriptors(kept_indices[class_id]).with_classes([name], get_embeddings)
            loss = self._compute_loss(self._replace_class_logits(class_id, class_bank))
            accepted_texts = []
            for text in texts:
                extended_bank = class_bank.add_descriptors({name: [text]}, get_embeddings, self._config)
                extended_loss = self._compute_loss(self._replace_class_logits(class_id, extended_bank))
                if extended_loss < loss - self._min_gain:
                    class_bank, loss = extended_bank, extended_loss
                    accepted_texts.append(text)
            if accepted_texts and loss < self._compute_loss(self._logits) - self._min_gain:
                selected_texts[class_id] = accepted_texts
                self._logits = self._replace_class_logits(class_id, class_bank)
        return selected_texts
