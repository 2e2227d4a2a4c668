"""OWL-ViT split for fine-tuning: a frozen vision encoder whose output is cached for each view, and trainable heads."""

import copy
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn.functional import elu
from torchvision.ops import box_convert
from transformers import AutoProcessor, OwlViTForObjectDetection

from detinfuse.backends.cpu_kernels import use_fast_linears
from detinfuse.backends.feature_cache import GPU_BATCH_SIZE, FeatureCache
from detinfuse.backends.pretrained import load_pretrained
from detinfuse.config.dvdet import HeadConfig, HostConfig
from detinfuse.data.images import ImageInfo
from detinfuse.data.verified_images import load_verified_image
from detinfuse.detection.dvdet.cache_keys import get_host_cache_key
from detinfuse.detection.dvdet.hosts import OwlVitHost, Regions
from detinfuse.detection.dvdet.views import BASE_VIEWS, MIRRORED_VIEWS, TILE_VIEWS, View
from detinfuse.utils.cache import compute_fingerprint
from detinfuse.utils.device import choose_precision
from detinfuse.utils.distributed import DistributedContext
from detinfuse.utils.timing import measure_stage

# An image's views are cropped consecutively, so caching the last decoded image is enough.
_load_last_image = functools.lru_cache(1)(load_verified_image)


def _crop_view(
    views_by_key: Mapping[ImageInfo, tuple[ImageInfo, View]], image_size: int, image: Image.Image | None, key: ImageInfo
) -> Tensor:
    """Return the view with this feature cache `key` as uint8, shape (image_size, image_size, 3)."""
    image_info, view = views_by_key[key]
    return torch.from_numpy(np.array(view.crop_image(image or _load_last_image(image_info), image_size)))


class VisionEncoderHost(OwlVitHost):
    """An OWL-ViT host that caches the vision encoder's output for each view, as the input of `DetectionHeads`."""

    def __init__(self, config: HostConfig, head_config: HeadConfig, max_cache_gb: float, device: str) -> None:
        super().__init__(config, max_cache_gb, device)
        self.views = BASE_VIEWS + TILE_VIEWS if head_config.tiles else BASE_VIEWS
        self.uses_bf16 = choose_precision(head_config.precision, device) == "bf16"
        # MIRRORED_VIEWS defines the view indices in the keys of the entries. See `_get_view_key`.
        encoder_key = {"views": MIRRORED_VIEWS, "bf16": self.uses_bf16, "device": device.partition(":")[0]}
        self._feature_cache = FeatureCache(get_host_cache_key(config) | encoder_key, max_cache_gb)

    @cached_property
    def network(self) -> Any:
        """The pretrained `OwlViTForObjectDetection`."""
        self._check_model_type()
        with measure_stage("loading"):
            directory = self.source.fetch_directory()
            return load_pretrained(OwlViTForObjectDetection, directory, torch.float32).to(self.device)

    @cached_property
    def _processor(self) -> Any:
        return AutoProcessor.from_pretrained(self.source.fetch_directory(), trust_remote_code=False)

    @cached_property
    def _vision_encoder(self) -> nn.Module:
        """The vision model without its final layer norm, which is trained as part of the heads."""
        vision_model = self.network.owlvit.vision_model
        encoder = nn.Sequential(vision_model.embeddings, vision_model.pre_layernorm, vision_model.encoder)
        encoder.to(torch.bfloat16 if self.uses_bf16 else torch.float32)
        if self.device == "cpu":
            use_fast_linears(encoder, pack=True)
        return encoder

    def get_text_encoder(self) -> tuple[Any, Any]:
        return self.network.owlvit, self._processor.tokenizer

    def encode_views(self, image_views: Sequence[tuple[ImageInfo, int]], image: Image.Image | None = None) -> Tensor:
        """Return the cached encoder output for each (image, view index) pair, or compute it.

        Args:
            image: The decoded image, if all pairs refer to the same one.

        Returns:
            The class token and the patch tokens, shape (views, 1 + patches, hidden_size). They are in bf16 at any
            encoder precision, which halves the cache size.
        """
        keys = [self._get_view_key(*image_view) for image_view in image_views]
        tokens_by_key = {}
        for key in keys:
            if features := self._feature_cache.get_features(key):
                tokens_by_key[key] = features["tokens"].to(self.device)
        if uncached_keys := [key for key in keys if key not in tokens_by_key]:
            crops = list(map(self._create_cropper(image_views, image), uncached_keys))
            tokens_by_key.update(zip(uncached_keys, self._encode_crops(crops), strict=True))
        return torch.stack([tokens_by_key[key] for key in keys])

    def _create_cropper(
        self, image_views: Iterable[tuple[ImageInfo, int]], image: Image.Image | None
    ) -> Callable[[ImageInfo], Tensor]:
        """Return a picklable function from the feature cache key of one of `image_views` to its crop."""
        views_by_key = {self._get_view_key(info, index): (info, self.views[index]) for info, index in image_views}
        return functools.partial(_crop_view, views_by_key, self.network.config.vision_config.image_size, image)

    @torch.no_grad()
    def _encode_crops(self, crops: Sequence[Tensor]) -> list[Tensor]:
        image_processor = self._processor.image_processor
        dtype = next(self._vision_encoder.parameters()).dtype
        all_tokens: list[Tensor] = []
        with measure_stage("host"):
            pixels = torch.stack([crop.to(self.device, non_blocking=True) for crop in crops]).permute(0, 3, 1, 2) / 255
            mean = pixels.new_tensor(image_processor.image_mean).view(-1, 1, 1)
            std = pixels.new_tensor(image_processor.image_std).view(-1, 1, 1)
            # A CPU is fastest on one view at a time.
            for batch in ((pixels - mean) / std).split(1 if self.device == "cpu" else GPU_BATCH_SIZE):
                all_tokens += self._vision_encoder(batch.to(dtype)).last_hidden_state.bfloat16().unbind()
        return all_tokens

    def cache_views(
        self,
        image_views: Iterable[tuple[ImageInfo, int]],
        distributed: DistributedContext,
        image: Image.Image | None = None,
    ) -> None:
        def compute_features(crops: Sequence[Tensor]) -> list[dict[str, Tensor]]:
            return [{"tokens": tokens} for tokens in self._encode_crops(crops)]

        image_views = list(image_views)
        keys = [self._get_view_key(*image_view) for image_view in image_views]
        crop_view = self._create_cropper(image_views, image)
        self._feature_cache.populate_cache(keys, compute_features, distributed, crop_view, "Encoding image views")

    def _get_view_key(self, image_info: ImageInfo, view_index: int) -> ImageInfo:
        """Return a view's key in the feature cache: `image_info` with a suffix on its digest."""
        view = self.views[view_index]
        suffix = MIRRORED_VIEWS.index(view) if view in MIRRORED_VIEWS else compute_fingerprint(view)[:8]
        return image_info._replace(digest=f"{image_info.digest}-{suffix}")


class DetectionHeads(nn.Module):
    """Trainable copies of OWL-ViT's layers after the vision encoder, and a learned offset for each class's embedding.

    The attribute names are checkpoint keys, and also select the optimizer's parameter groups.
    """

    def __init__(self, host: VisionEncoderHost, class_count: int) -> None:
        super().__init__()
        network = host.network
        self.uses_bf16 = host.uses_bf16
        self.token_norm = copy.deepcopy(network.owlvit.vision_model.post_layernorm)
        self.cell_norm = copy.deepcopy(network.layer_norm)
        self.class_head = copy.deepcopy(network.class_head)
        self.box_head = copy.deepcopy(network.box_head)
        self.class_vectors = nn.Parameter(torch.zeros(class_count, self.class_head.dense0.out_features))
        self.box_bias = nn.Buffer(network.box_bias.clone(), persistent=False)
        self.requires_grad_(True)

    def _use_mixed_precision(self) -> torch.autocast:
        """Return the autocast context for the large linear layers. The small output layers stay in fp32."""
        return torch.autocast(self.box_bias.device.type, torch.bfloat16, enabled=self.uses_bf16)

    def compute_patch_features(self, patch_tokens: Tensor, class_token: Tensor) -> Tensor:
        """Multiply each patch token by the class token, with layer norms before and after, as OWL-ViT does."""
        return self.cell_norm(self.token_norm(patch_tokens.float()) * self.token_norm(class_token.float()))

    def compute_class_features(self, patch_features: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return each patch's vector in the text embedding space, its logit shift, and its logit scale."""
        head = self.class_head
        with self._use_mixed_precision():
            embeddings = head.dense0(patch_features)
        return embeddings.float(), head.logit_shift(patch_features), elu(head.logit_scale(patch_features)) + 1

    def predict_boxes(self, patch_features: Tensor, patch_indices: Tensor | slice) -> Tensor:
        """Return the box of each patch at `patch_indices`, as x1, y1, x2, y2 in fractions of the view's size."""
        head = self.box_head
        with self._use_mixed_precision():
            hidden_states = head.gelu(head.dense1(head.gelu(head.dense0(patch_features))))
        box_logits = head.dense2(hidden_states.float()) + self.box_bias[patch_indices]
        return box_convert(box_logits.sigmoid(), "cxcywh", "xyxy")

    def forward(self, tokens: Tensor, with_boxes: bool = True) -> tuple[Tensor, Sequence[Regions]]:
        """Apply the heads to the encoder output of several views.

        Args:
            tokens: Shape (views, 1 + patches, hidden_size).
            with_boxes: If false, the box head is skipped and each proposal is its patch's prior box.

        Returns:
            The patch features, shape (views, patches, hidden_size), and the regions of each view.
        """
        patch_features = self.compute_patch_features(tokens[:, 1:], tokens[:, :1])
        embeddings, shift, scale = self.compute_class_features(patch_features)
        if with_boxes:
            boxes = self.predict_boxes(patch_features, slice(None))
        else:
            boxes = box_convert(self.box_bias.sigmoid(), "cxcywh", "xyxy").expand(len(tokens), -1, -1)
        grid_size = round(patch_features.shape[1] ** 0.5)
        grids = embeddings.mT.unflatten(2, (grid_size, grid_size))
        return patch_features, list(map(Regions, grids, boxes, shift, scale, torch.ones_like(shift)))
