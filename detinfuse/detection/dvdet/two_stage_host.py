"""The paper's form of a host: a detector proposes boxes, and CLIP embeds them."""

from functools import cached_property
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import normalize

from detinfuse.config.dvdet import HostConfig
from detinfuse.data.images import ImageInfo
from detinfuse.detection.dvdet.clip_encoder import ClipEncoder
from detinfuse.detection.dvdet.hosts import Host, Regions, extract_roi_maps
from detinfuse.detection.dvdet.proposals import MAX_PROPOSALS, build_proposal_detector
from detinfuse.utils import InputError
from detinfuse.utils.distributed import DistributedContext
from detinfuse.utils.timing import measure_stage

ROI_SIZE = 7


class TwoStageHost(Host):
    """Uses another detector's boxes as class-agnostic proposals, and its scores as their objectness."""

    model_types = ("clip", "siglip")

    def __init__(self, config: HostConfig, max_cache_gb: float, device: str) -> None:
        self._proposal_detector = build_proposal_detector(config)
        super().__init__(config, max_cache_gb, device)

    @cached_property
    def _encoder(self) -> ClipEncoder:
        self._check_model_type()
        with measure_stage("loading"):
            encoder = ClipEncoder(self.source.fetch_directory(), self.device)
        patch_size = encoder.model.config.vision_config.patch_size
        if self.config.crop_size and self.config.crop_size % patch_size:
            raise InputError(
                f"dvdet.host.crop_size is {self.config.crop_size}, which is not a multiple of the patch size of "
                f"{self.source.name}, {patch_size}"
            )
        return encoder

    def encode_image(self, image_info: ImageInfo, image: Image.Image) -> Regions:
        # This comes first, so that an unsuitable model is refused before the proposal detector's weights download.
        grid = self._encoder.compute_feature_map(image)
        detector = self._proposal_detector
        detector.populate_cache([(image_info, "")], DistributedContext(self.device))
        proposals = detector.get_unfiltered_detections(image_info).filter_by_score(detector.threshold)
        boxes = torch.from_numpy(proposals.boxes[:MAX_PROPOSALS]).to(self.device)
        objectness = torch.from_numpy(proposals.scores[:MAX_PROPOSALS, None]).to(self.device)
        scale = self._encoder.model.logit_scale.exp().expand_as(objectness).clone()
        regions = Regions(grid, boxes, torch.zeros_like(scale), scale, objectness)
        if not (self.config.crop_size and len(boxes)):
            return regions
        crop_embeddings = self._encoder.embed_crops(image, boxes, self.config.crop_size)
        return regions._replace(embeddings=normalize(crop_embeddings) + normalize(self.get_region_features(regions)))

    def get_region_features(self, regions: Regions) -> Tensor:
        if regions.embeddings is not None:
            return regions.embeddings
        return extract_roi_maps(regions.grid, regions.boxes, ROI_SIZE).mean((2, 3))

    def compute_scores(self, logits: Tensor, regions: Regions) -> Tensor:
        """Return the geometric mean of CLIP's class probability and the proposal's objectness."""
        return (logits.softmax(-1) * regions.objectness.clamp(0, 1)).sqrt()

    def get_text_encoder(self) -> tuple[Any, Any]:
        return self._encoder.model, self._encoder.processor.tokenizer
