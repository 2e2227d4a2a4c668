"""CLIP or SigLIP as a region encoder: dense patch embeddings, and the embeddings of box crops."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import linear
from transformers import AutoModel, AutoProcessor

from detinfuse.backends.cpu_kernels import use_fast_linears
from detinfuse.backends.pretrained import load_pretrained

CROP_BATCH_SIZE = 64
# A crop's sides are this multiple of its box's sides.
CROP_SCALE = 1.2
# A crop is resized to a square. Its shorter side is at least this fraction of its box's longer side, which limits the
# distortion of thin objects.
MIN_CROP_ASPECT = 0.7
MIN_CROP_PIXELS = 24


def compute_crop_boxes(boxes: Tensor, image_size: tuple[int, int]) -> Tensor:
    """Return the pixel coordinates of the crops around normalized x1, y1, x2, y2 `boxes`, clipped to the image."""
    image_sides = boxes.new_tensor(image_size)
    corners = boxes.clamp(0, 1).view(-1, 2, 2) * image_sides
    centers = corners.mean(1)
    box_sides = corners[:, 1] - corners[:, 0]
    min_sides = (MIN_CROP_ASPECT * box_sides.amax(1, keepdim=True)).clamp(min=MIN_CROP_PIXELS)
    half_sides = (CROP_SCALE * box_sides).maximum(min_sides) / 2
    return torch.cat([(centers - half_sides).clamp(min=0), (centers + half_sides).minimum(image_sides)], 1)


class ClipEncoder:
    """A frozen `CLIPModel` or `SiglipModel`. All embeddings are in the text embedding space, and are not normalized."""

    def __init__(self, directory: Path, device: str) -> None:
        self.model: Any = load_pretrained(AutoModel, directory, torch.float32).to(device)
        self.processor = AutoProcessor.from_pretrained(directory, trust_remote_code=False)
        if device == "cpu":
            use_fast_linears(self.model, pack=False)

    def _compute_pixel_values(self, images: Sequence[Image.Image]) -> Tensor:
        """Normalize `images`, which all have one size, without the processor's resizing and center crop."""
        image_processor = self.processor.image_processor
        pixels = torch.from_numpy(np.stack(images)).to(self.model.device) / 255  # type: ignore[arg-type]
        pixels = (pixels - pixels.new_tensor(image_processor.image_mean)) / pixels.new_tensor(image_processor.image_std)
        return pixels.permute(0, 3, 1, 2)

    def compute_feature_map(self, image: Image.Image) -> Tensor:
        """Return an embedding for each patch, shape (embedding_size, rows, columns).

        The last attention applies only its value and output projections, because it would mix in the whole image.
        """
        vision_config = self.model.config.vision_config
        pixel_values = self._compute_pixel_values([image.resize((vision_config.image_size,) * 2)])
        outputs = self.model.vision_model(pixel_values, output_hidden_states=True)
        if self.model.config.model_type == "siglip":
            embeddings = self._project_siglip_patches(outputs.last_hidden_state[0])
        else:
            embeddings = self._project_clip_patches(outputs.hidden_states[-2][0, 1:])
        grid_size = vision_config.image_size // vision_config.patch_size
        return embeddings.T.reshape(-1, grid_size, grid_size)

    def _project_clip_patches(self, patch_states: Tensor) -> Tensor:
        vision_model = self.model.vision_model
        last_layer = vision_model.encoder.layers[-1]
        values = last_layer.self_attn.out_proj(last_layer.self_attn.v_proj(last_layer.layer_norm1(patch_states)))
        return self.model.visual_projection(vision_model.post_layernorm(values))

    def _project_siglip_patches(self, patch_states: Tensor) -> Tensor:
        head = self.model.vision_model.head
        attention = head.attention
        values = linear(patch_states, attention.in_proj_weight.chunk(3)[2], attention.in_proj_bias.chunk(3)[2])
        values = attention.out_proj(values)
        return values + head.mlp(head.layernorm(values))

    def embed_crops(self, image: Image.Image, boxes: Tensor, crop_size: int) -> Tensor:
        """Embed a crop of `crop_size` pixels around each of at least one box, shape (n, embedding_size)."""
        embeddings = []
        for crop_boxes in compute_crop_boxes(boxes, image.size).split(CROP_BATCH_SIZE):
            crops = [image.resize((crop_size, crop_size), box=box, reducing_gap=3) for box in crop_boxes.tolist()]
            pixel_values = self._compute_pixel_values(crops)
            embeddings.append(self.model.get_image_features(pixel_values, interpolate_pos_encoding=True).pooler_output)
        return torch.cat(embeddings)
