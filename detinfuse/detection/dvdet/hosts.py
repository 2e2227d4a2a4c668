"""Hosts: the frozen detectors that DVDet extends. A host provides proposals, their features, and text embeddings."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import safetensors.torch
import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import elu, normalize
from torchvision.ops import roi_align

from detinfuse.backends.feature_cache import CACHE_KIND, FeatureCache
from detinfuse.backends.hub import find_model
from detinfuse.backends.pretrained import compute_text_features, load_hf_config
from detinfuse.config.dvdet import HostConfig
from detinfuse.data.images import ImageInfo, load_image
from detinfuse.detection.dvdet.cache_keys import get_host_cache_key
from detinfuse.detection.dvdet.views import View
from detinfuse.detection.owl_vit import OwlVit
from detinfuse.utils import InputError
from detinfuse.utils.cache import DiskCache, compute_fingerprint
from detinfuse.utils.distributed import DistributedContext
from detinfuse.utils.timing import measure_stage

TEXT_BATCH_SIZE = 64


class Regions(NamedTuple):
    """The host's output for one image. A proposal's logit for a text is `(cosine + shift) * scale`.

    The field names are the tensor names in the feature cache, so renaming one breaks existing entries.

    Args:
        grid: The feature map in the text embedding space, shape (embedding_size, rows, columns).
        boxes: The proposals, shape (n, 4): x1, y1, x2, y2 as fractions of the image size.
        shift, scale, objectness: Shape (n, 1).
        embeddings: The proposals' feature vectors, shape (n, embedding_size), unless they are derived from `grid`.
    """

    grid: Tensor
    boxes: Tensor
    shift: Tensor
    scale: Tensor
    objectness: Tensor
    embeddings: Tensor | None = None

    def select_proposals(self, indices: Tensor | slice) -> "Regions":
        tensors = {name: tensor[indices] for name, tensor in self.as_tensors().items() if name != "grid"}
        return self._replace(**tensors)

    def as_tensors(self) -> dict[str, Tensor]:
        return {name: tensor for name, tensor in self._asdict().items() if tensor is not None}


def extract_roi_maps(feature_map: Tensor, boxes: Tensor, output_size: int) -> Tensor:
    """Apply RoIAlign to a feature map of shape (channels, rows, columns).

    Args:
        boxes: Shape (n, 4): x1, y1, x2, y2 as fractions of the image size.

    Returns:
        Shape (n, channels, output_size, output_size).
    """
    _, row_count, column_count = feature_map.shape
    scaled_boxes = boxes * boxes.new_tensor([column_count, row_count, column_count, row_count])
    return roi_align(feature_map[None], [scaled_boxes], output_size, sampling_ratio=2, aligned=True)


def _load_input(image: Image.Image | None, image_info: ImageInfo) -> tuple[ImageInfo, Image.Image]:
    return image_info, image or load_image(image_info.path)


class Host(ABC):
    """A frozen detector with a feature cache. Its weights are loaded on the first cache miss.

    Attributes:
        model_types: The supported values of `model_type` in the transformers config of `config.model`.
        views: The crops of each image that the model processes.
    """

    model_types: tuple[str, ...]
    views: tuple[View, ...] = (View(),)

    def __init__(self, config: HostConfig, max_cache_gb: float, device: str) -> None:
        self.config = config
        self.device = device
        self.source = find_model(config.model, config.revision)
        self._feature_cache = FeatureCache(get_host_cache_key(config), max_cache_gb)
        self._text_cache = DiskCache(CACHE_KIND, {"text_encoder": self.source.cache_key, "types": self.model_types})
        self._writes_cache = max_cache_gb > 0

    @abstractmethod
    def encode_image(self, image_info: ImageInfo, image: Image.Image) -> Regions:
        """Compute the proposals and the feature map of `image`, without the feature cache."""

    @abstractmethod
    def get_region_features(self, regions: Regions) -> Tensor:
        """Return one feature vector per proposal, shape (n, embedding_size)."""

    @abstractmethod
    def compute_scores(self, logits: Tensor, regions: Regions) -> Tensor:
        """Convert logits of shape (n, classes) to scores in [0, 1]."""

    @abstractmethod
    def get_text_encoder(self) -> tuple[Any, Any]:
        """Return a model that has `get_text_features`, and its tokenizer."""

    def cache_views(
        self,
        image_views: Iterable[tuple[ImageInfo, int]],
        distributed: DistributedContext,
        image: Image.Image | None = None,
    ) -> None:
        """Compute and cache the missing features of each (image, view index) pair, up to the cache's size limit.

        Args:
            image: The decoded image, if all pairs refer to the same one. Otherwise, each image is read from disk.
        """

        def compute_features(batch: Iterable[tuple[ImageInfo, Image.Image]]) -> list[dict[str, Tensor]]:
            return [self.get_regions(*image_input).as_tensors() for image_input in batch]

        image_infos = (image_info for image_info, _ in image_views)
        self._feature_cache.populate_cache(image_infos, compute_features, distributed, partial(_load_input, image))

    def get_regions(self, image_info: ImageInfo, image: Image.Image | None = None) -> Regions:
        """Return the cached regions of an image, or compute them. `image` avoids decoding the file again."""
        if features := self._feature_cache.get_features(image_info):
            return Regions(**{name: tensor.to(self.device) for name, tensor in features.items()})
        with measure_stage("host"), torch.no_grad():
            return self.encode_image(image_info, image or load_image(image_info.path))

    @torch.no_grad()
    def embed_texts(self, texts: Sequence[str]) -> Tensor:
        """Return unit vectors on the CPU, shape (len(texts), embedding_size). They are cached like features."""
        # Sorting by length minimizes the padding in each batch.
        unique_texts = sorted(dict.fromkeys(texts), key=len)
        contents = {text: self._text_cache.get(compute_fingerprint(text)) for text in unique_texts}
        embeddings = {
            text: safetensors.torch.load(content)["embedding"] for text, content in contents.items() if content
        }
        if missing_texts := [text for text in unique_texts if text not in embeddings]:
            for text, embedding in zip(missing_texts, self._encode_texts(missing_texts), strict=True):
                embeddings[text] = embedding.clone()
                if self._writes_cache:
                    content = safetensors.torch.save({"embedding": embeddings[text]})
                    self._text_cache.put(compute_fingerprint(text), content)
        return torch.stack([embeddings[text] for text in texts])

    def _encode_texts(self, texts: Sequence[str]) -> Tensor:
        batches = (texts[start : start + TEXT_BATCH_SIZE] for start in range(0, len(texts), TEXT_BATCH_SIZE))
        with measure_stage("text encoder"):
            embeddings = [compute_text_features(*self.get_text_encoder(), batch) for batch in batches]
            return normalize(torch.cat(embeddings)).cpu()

    def _check_model_type(self) -> None:
        model_type = load_hf_config(self.source.fetch_directory(with_weights=False)).model_type
        if model_type not in self.model_types:
            expected_types = " or ".join(map(repr, self.model_types))
            raise InputError(
                f"dvdet.host.model: {self.source.name} has the model type '{model_type}', but {expected_types} is "
                "required. Use an OWL-ViT model with dvdet.host.proposals null, or a CLIP or SigLIP model with "
                "proposals"
            )


class OwlVitHost(Host):
    """OWL-ViT as the host. Each patch of the feature map proposes one box."""

    model_types = ("owlvit",)

    @cached_property
    def _detector(self) -> OwlVit:
        self._check_model_type()
        detector = OwlVit(model=self.source.name, revision=self.source.revision)
        with measure_stage("loading"):
            detector.load(self.device)
        return detector

    def encode_image(self, image_info: ImageInfo, image: Image.Image) -> Regions:
        pixel_values = self._detector.create_preprocessor()(image)["pixel_values"]
        feature_map, boxes = self._detector.encode_images(pixel_values)
        class_head = self._detector.network.class_head
        patch_features = feature_map[0].flatten(0, 1)
        shift = class_head.logit_shift(patch_features)
        scale = elu(class_head.logit_scale(patch_features)) + 1
        grid = class_head.dense0(feature_map[0]).permute(2, 0, 1).contiguous()
        return Regions(grid, boxes[0], shift, scale, objectness=torch.ones_like(shift))

    def get_region_features(self, regions: Regions) -> Tensor:
        return regions.grid.flatten(1).T

    def compute_scores(self, logits: Tensor, regions: Regions) -> Tensor:
        return logits.sigmoid()

    def get_text_encoder(self) -> tuple[Any, Any]:
        return self._detector.network.owlvit, self._detector.processor.tokenizer
