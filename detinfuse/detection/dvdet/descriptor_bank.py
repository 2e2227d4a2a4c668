"""`DescriptorBank`: the text descriptors of each class and their embeddings."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize

from detinfuse.config.dvdet import DvdetConfig
from detinfuse.detection.owl_vit import format_class_prompt
from detinfuse.utils.case_folding import get_class_key

# Maps n texts to unit vectors of shape (n, embedding_size).
TextEmbedder = Callable[[Sequence[str]], Tensor]


class DescriptorSelection(NamedTuple):
    """The similarity of each proposal to each class, and the descriptors from which it was computed.

    Args:
        similarities: Shape (proposals, classes).
        descriptor_indices: Shape (proposals, classes, up to top_n): indices into the bank's `texts` by descending
            similarity, padded with -1.
    """

    similarities: Tensor
    descriptor_indices: Tensor


def format_descriptor_prompt(class_name: str, descriptor: str) -> str:
    """Return the text that is embedded for a descriptor.

    A descriptor of a part is combined with `class_name`, because the host gives "a tail" a low score on a whole dog.
    A descriptor that starts with "like " is a synonym or a subtype, and replaces `class_name`.
    """
    if descriptor.startswith("like "):
        return f"a photo of {descriptor.removeprefix('like ')}"
    return f"{format_class_prompt(class_name)} with {descriptor}"


@dataclass(frozen=True)
class DescriptorBank:
    """An immutable set of descriptors, each of which belongs to one class. All embeddings are unit vectors.

    Args:
        classes: The class names. A class id is an index into this list.
        class_embeddings: The embeddings of the class names, shape (classes, embedding_size).
        texts: The descriptors.
        class_ids: The class id of each descriptor.
        embeddings: The embeddings of the descriptors, shape (descriptors, embedding_size).
        background_count: The number of classes at the end of `classes` that are scored, but never detected.
    """

    classes: list[str]
    class_embeddings: Tensor
    texts: list[str]
    class_ids: list[int]
    embeddings: Tensor
    background_count: int = 0

    @classmethod
    def from_class_names(cls, classes: Sequence[str], embed_texts: TextEmbedder) -> "DescriptorBank":
        """Create a bank that has `classes` and no descriptors."""
        class_embeddings = embed_texts([format_class_prompt(name) for name in classes])
        return cls(list(classes), class_embeddings, [], [], class_embeddings[:0])

    @property
    def foreground_classes(self) -> list[str]:
        return self.classes[: len(self.classes) - self.background_count]

    @cached_property
    def indices_by_class(self) -> list[list[int]]:
        """The descriptor indices of each class id."""
        indices_by_class: list[list[int]] = [[] for _ in self.classes]
        for index, class_id in enumerate(self.class_ids):
            indices_by_class[class_id].append(index)
        return indices_by_class

    @cached_property
    def _padded_indices(self) -> Tensor:
        """`indices_by_class` as a tensor that is padded with -1."""
        max_count = max(map(len, self.indices_by_class))
        rows = [indices + [-1] * (max_count - len(indices)) for indices in self.indices_by_class]
        return torch.tensor(rows, device=self.class_embeddings.device).long()

    def get_descriptors_by_class(self) -> dict[str, list[str]]:
        return {
            name: [self.texts[index] for index in indices]
            for name, indices in zip(self.classes, self.indices_by_class, strict=True)
        }

    def select_descriptors(self, features: Tensor, top_n: int, name_weight: float = 0.0) -> DescriptorSelection:
        """Score each class by the mean cosine similarity of its `top_n` most similar descriptors.

        Args:
            features: Unit vectors, shape (proposals, embedding_size).
            name_weight: The interpolation weight of the class name's similarity. A class without descriptors is
                scored by its name alone.
        """
        name_similarities = features @ self.class_embeddings.T
        padded_indices = self._padded_indices
        top_n = min(top_n, padded_indices.shape[1])
        if not top_n:
            return DescriptorSelection(name_similarities, padded_indices.new_empty(*name_similarities.shape, 0))
        cosines = (features @ self.embeddings.T)[:, padded_indices].masked_fill(padded_indices < 0, -torch.inf)
        top_cosines, top_columns = cosines.topk(top_n)
        descriptor_indices = padded_indices.expand(len(features), -1, -1).gather(2, top_columns)
        selected_counts = (padded_indices >= 0).sum(1).clamp(max=top_n)
        mean_cosines = top_cosines.masked_fill(descriptor_indices < 0, 0).sum(-1) / selected_counts.clamp(min=1)
        interpolated = mean_cosines.lerp(name_similarities, name_weight)
        similarities = torch.where(selected_counts > 0, interpolated, name_similarities)
        return DescriptorSelection(similarities, descriptor_indices)

    def keep_descriptors(self, indices: Sequence[int]) -> "DescriptorBank":
        """Return a bank with only the descriptors at `indices`, in that order."""
        return replace(
            self,
            texts=[self.texts[index] for index in indices],
            class_ids=[self.class_ids[index] for index in indices],
            embeddings=self.embeddings[list(indices)],
        )

    def add_descriptors(
        self, descriptors: Mapping[str, Sequence[str]], embed_texts: TextEmbedder, config: DvdetConfig
    ) -> "DescriptorBank":
        """Return a bank with `descriptors`, which are keyed by class name, added one at a time.

        A descriptor whose cosine similarity to an existing one of any class exceeds `config.merge_above` is not added.
        Instead, the existing embedding moves toward it by `config.merge_weight`.
        """
        candidates = [(self.classes.index(name), text) for name, texts in descriptors.items() for text in texts]
        if not candidates:
            return self
        prompts = [format_descriptor_prompt(self.classes[class_id], text) for class_id, text in candidates]
        candidate_embeddings = embed_texts(prompts).to(self.class_embeddings.device)
        texts = list(self.texts)
        class_ids = list(self.class_ids)
        # A buffer with capacity for all candidates. Only its first `len(texts)` rows are valid.
        embeddings = torch.cat([self.embeddings, candidate_embeddings])
        for (class_id, text), embedding in zip(candidates, candidate_embeddings, strict=True):
            if config.merge_above is not None and texts:
                cosine, nearest_index = (embeddings[: len(texts)] @ embedding).max(0)
                if cosine > config.merge_above:
                    merged_embedding = embeddings[nearest_index].lerp(embedding, config.merge_weight)
                    embeddings[nearest_index] = normalize(merged_embedding, dim=0)
                    continue
            embeddings[len(texts)] = embedding
            texts.append(text)
            class_ids.append(class_id)
        return replace(self, texts=texts, class_ids=class_ids, embeddings=embeddings[: len(texts)].clone())

    def with_classes(self, classes: Sequence[str], embed_texts: TextEmbedder) -> "DescriptorBank":
        """Return a bank for `classes`, in that order. Known classes keep their descriptors, and new ones have none."""
        id_by_key = {get_class_key(name): class_id for class_id, name in enumerate(self.classes)}
        class_embeddings = self.class_embeddings
        new_classes = [name for name in classes if get_class_key(name) not in id_by_key]
        if new_classes:
            new_embeddings = DescriptorBank.from_class_names(new_classes, embed_texts).class_embeddings
            class_embeddings = torch.cat([class_embeddings, new_embeddings.to(class_embeddings.device)])
            id_by_key |= {get_class_key(name): class_id for class_id, name in enumerate(new_classes, len(self.classes))}
        source_ids = [id_by_key[get_class_key(name)] for name in classes]
        indices = []
        class_ids = []
        for class_id, source_id in enumerate(source_ids):
            if source_id < len(self.classes):
                indices += self.indices_by_class[source_id]
                class_ids += [class_id] * len(self.indices_by_class[source_id])
        texts = [self.texts[index] for index in indices]
        return DescriptorBank(list(classes), class_embeddings[source_ids], texts, class_ids, self.embeddings[indices])

    def to(self, device: torch.device | str) -> "DescriptorBank":
        return replace(self, class_embeddings=self.class_embeddings.to(device), embeddings=self.embeddings.to(device))

    def as_tensors(self) -> dict[str, Tensor]:
        """Serialize to CPU tensors. The keys are part of the checkpoint and weights file formats."""
        json_bytes = json.dumps([self.classes, self.texts, self.class_ids]).encode()
        background_tensors = {"background_count": torch.tensor(self.background_count)} if self.background_count else {}
        return background_tensors | {
            "words": torch.tensor(list(json_bytes), dtype=torch.uint8),
            "names": self.class_embeddings.cpu().clone(),
            "embeddings": self.embeddings.cpu().clone(),
        }

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, Tensor]) -> "DescriptorBank":
        """Deserialize the output of `as_tensors`. Other keys are ignored."""
        classes, texts, class_ids = json.loads(bytes(tensors["words"].tolist()))
        background_count = int(tensors.get("background_count", 0))
        return cls(classes, tensors["names"], texts, class_ids, tensors["embeddings"], background_count)
