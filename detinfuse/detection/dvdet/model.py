"""DVDet on a frozen host: the conditional context prompt, its training loss, and inference."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, linear, normalize, pad
from torchvision.ops import batched_nms, box_iou

from detinfuse.config.dvdet import DvdetConfig
from detinfuse.data.annotations.dataset import AnnotatedImage
from detinfuse.data.box_matching import MATCH_IOU
from detinfuse.data.detections import Detections
from detinfuse.data.images import ImageInfo
from detinfuse.detection.detector import SCORE_FLOOR
from detinfuse.detection.dvdet.descriptor_bank import DescriptorBank, DescriptorSelection
from detinfuse.detection.dvdet.descriptor_gain import BoxFeatures
from detinfuse.detection.dvdet.hosts import Host, Regions, extract_roi_maps
from detinfuse.detection.owl_vit import NMS_IOU
from detinfuse.utils.distributed import DistributedContext

# COCO's `maxDets`. This many boxes are kept even if they score below SCORE_FLOOR, because they affect AP.
MIN_DETECTIONS = 100
# The factor on the scores of a proposal's other classes than its best, so that a threshold counts an object once.
RUNNER_UP_WEIGHT = 0.5


class ContextPrompt(nn.Module):
    """The paper's MetaNet: a zero-initialized 3×3 convolution over the 3×3 RoI map of an enlarged proposal."""

    def __init__(self, embedding_size: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(embedding_size, embedding_size, 3, 3))

    def forward(self, feature_map: Tensor, enlarged_boxes: Tensor) -> Tensor:
        """Return a context vector for each box, shape (n, embedding_size)."""
        roi_maps = extract_roi_maps(normalize(feature_map, dim=0), enlarged_boxes, 3)
        # A convolution whose kernel has the size of its input is a linear layer.
        return linear(roi_maps.flatten(1), self.weight.flatten(1))


class LossOutput(NamedTuple):
    """The loss of one view, and statistics of its m proposals that were matched to a ground-truth box.

    Args:
        loss: The sum over the view's proposals, a scalar.
        class_ids: The ground-truth classes, shape (m,).
        predicted_class_ids: The base classes with the highest logits, shape (m,).
        descriptor_indices: The selected descriptors of the ground-truth class, shape (m, up to top_n), padded with -1.
    """

    loss: Tensor
    class_ids: Tensor
    predicted_class_ids: Tensor
    descriptor_indices: Tensor


def enlarge_boxes(boxes: Tensor, margin: float, image_info: ImageInfo) -> Tensor:
    """Extend normalized x1, y1, x2, y2 `boxes` by `margin` pixels on each side, and clip them to the image."""
    normalized_margins = boxes.new_tensor([margin / image_info.width, margin / image_info.height])
    return (boxes + torch.cat([-normalized_margins, normalized_margins])).clamp(0, 1)


class DvdetModel(nn.Module):
    """Classifies a host's proposals against a descriptor bank. Its only trainable module is the context prompt."""

    def __init__(self, config: DvdetConfig, host: Host, descriptor_bank: DescriptorBank) -> None:
        super().__init__()
        self.config = config
        self.host = host
        self.descriptor_bank = descriptor_bank
        self.prompt = ContextPrompt(descriptor_bank.class_embeddings.shape[1]) if config.lr else None

    def get_class_vectors(self) -> Tensor | None:
        """Return the learned offsets of the class embeddings, shape (classes, embedding_size), if there are any."""
        return None

    def classify_proposals(
        self, image_info: ImageInfo, regions: Regions, indices: Tensor | slice
    ) -> tuple[Tensor, DescriptorSelection]:
        """Return the logits of the n proposals at `indices`, shape (n, classes), and their selected descriptors."""
        features = self.host.get_region_features(regions)[indices]
        return self.compute_logits(image_info, features, regions.select_proposals(indices))

    def _apply_prompt(self, image_info: ImageInfo, features: Tensor, regions: Regions) -> Tensor:
        """Return the unit vectors of the proposals in `regions`, with their context added."""
        features = normalize(features)
        if not self.prompt:
            return features
        context = self.prompt(regions.grid, enlarge_boxes(regions.boxes, self.config.margin, image_info))
        return normalize(features + context)

    def compute_logits(
        self, image_info: ImageInfo, features: Tensor, regions: Regions
    ) -> tuple[Tensor, DescriptorSelection]:
        """Return logits of shape (n, classes) and the selected descriptors.

        Args:
            features: The feature vector of each proposal in `regions`, shape (n, embedding_size).
        """
        features = self._apply_prompt(image_info, features, regions)
        selection = self.descriptor_bank.select_descriptors(features, self.config.top_n, self.config.name_weight)
        similarities = selection.similarities
        class_vectors = self.get_class_vectors()
        if class_vectors is not None:
            similarities = similarities + features @ class_vectors.T
        return (similarities + regions.shift) * regions.scale / self.config.temperature, selection

    def _build_targets(self, ground_truth: Detections) -> tuple[Tensor, Tensor]:
        """Return the boxes and the class ids of `ground_truth` on the host's device."""
        class_ids = [self.descriptor_bank.classes.index(label) for label in ground_truth.labels]
        boxes = torch.from_numpy(ground_truth.boxes).to(self.host.device)
        return boxes, torch.tensor(class_ids, device=self.host.device).long()

    def compute_losses(
        self, image_views: Sequence[tuple[AnnotatedImage, int]], base_class_count: int
    ) -> list[LossOutput]:
        """Compute the loss of each (image, view index) pair. A frozen host has only view 0.

        Args:
            base_class_count: The number of classes that are trained. They are the first ones in the descriptor bank.
        """
        return [self._compute_image_loss(image, base_class_count) for image, _ in image_views]

    def _compute_image_loss(self, image: AnnotatedImage, base_class_count: int) -> LossOutput:
        """Compute the cross-entropy over the base classes and a background class whose logit is zero."""
        boxes, class_ids = self._build_targets(image.boxes)
        regions = self.host.get_regions(image.image)
        positives, class_ids, negatives = self._sample_proposals(regions, boxes, class_ids, base_class_count)
        logits, selection = self.classify_proposals(image.image, regions, torch.cat([positives, negatives]))
        logits = logits[:, :base_class_count]
        targets = pad(class_ids, (0, len(negatives)), value=base_class_count)
        loss = cross_entropy(pad(logits, (0, 1)), targets, reduction="sum")
        descriptor_indices = selection.descriptor_indices[torch.arange(len(class_ids)), class_ids]
        return LossOutput(loss, class_ids, logits[: len(class_ids)].argmax(-1), descriptor_indices)

    @torch.no_grad()
    def compute_box_features(self, images: Sequence[AnnotatedImage], base_class_count: int) -> BoxFeatures:
        """Return the proposals that training matches to the boxes of `images`."""
        image_features = []
        for image in images:
            regions = self.host.get_regions(image.image)
            indices, class_ids, _ = self._sample_proposals(regions, *self._build_targets(image.boxes), base_class_count)
            matched = regions.select_proposals(indices)
            features = self._apply_prompt(image.image, self.host.get_region_features(regions)[indices], matched)
            image_features.append(BoxFeatures(features, matched.shift, matched.scale, class_ids))
        return BoxFeatures(*map(torch.cat, zip(*image_features, strict=True)))

    @torch.no_grad()
    def _sample_proposals(
        self, regions: Regions, boxes: Tensor, class_ids: Tensor, base_class_count: int
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Select the training proposals by the host's scores for the class names.

        Returns:
            The index of the best proposal for each ground-truth box that has one at `MATCH_IOU`, the class ids of those
            boxes, and the indices of the hard negatives: the best-scoring proposals that match no box.
        """
        class_embeddings = self.descriptor_bank.class_embeddings[:base_class_count]
        cosines = normalize(self.host.get_region_features(regions)) @ class_embeddings.T
        scores = self.host.compute_scores((cosines + regions.shift) * regions.scale, regions)
        is_match = box_iou(regions.boxes, boxes) >= MATCH_IOU
        has_proposal = is_match.any(0)
        if len(scores):
            positives = scores[:, class_ids].masked_fill(~is_match, -1).argmax(0)[has_proposal]
        else:
            positives = class_ids.new_empty(0)
        unmatched = torch.where(~is_match.any(1))[0]
        hardest = scores[unmatched].amax(1).topk(min(self.config.hard_negatives, len(unmatched))).indices
        return positives, class_ids[has_proposal], unmatched[hardest]

    @torch.no_grad()
    def detect(self, image_info: ImageInfo, image: Image.Image | None = None) -> Detections:
        """Return an image's detections by descending score. `image` avoids decoding the file again."""
        self.host.cache_views([(image_info, 0)], DistributedContext(self.host.device), image)
        regions = self.host.get_regions(image_info, image)
        logits, selection = self.classify_proposals(image_info, regions, slice(None))
        indices, class_ids, scores = self._select_top_classes(self.host.compute_scores(logits, regions))
        kept = batched_nms(regions.boxes[indices], scores, class_ids, NMS_IOU)
        kept = kept[: max(MIN_DETECTIONS, int((scores[kept] > SCORE_FLOOR).sum()))]
        indices = indices[kept]
        class_ids = class_ids[kept]
        descriptor_indices = selection.descriptor_indices[indices, class_ids]
        return self._build_detections(regions.boxes[indices], class_ids, scores[kept], descriptor_indices)

    def _select_top_classes(self, scores: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the proposal index, class id and score of each proposal's best classes, except background classes."""
        top_scores, class_ids = scores.topk(min(self.config.classes_per_box, scores.shape[1]))
        top_scores[:, 1:] *= RUNNER_UP_WEIGHT
        indices, ranks = torch.where(class_ids < len(self.descriptor_bank.foreground_classes))
        return indices, class_ids[indices, ranks], top_scores[indices, ranks]

    def _build_detections(
        self, boxes: Tensor, class_ids: Tensor, scores: Tensor, descriptor_indices: Tensor
    ) -> Detections:
        bank = self.descriptor_bank
        labels = [bank.classes[class_id] for class_id in class_ids.tolist()]
        descriptors = [[bank.texts[index] for index in row if index >= 0] for row in descriptor_indices.tolist()]
        return Detections(labels, scores.cpu().numpy(), boxes.cpu().numpy(), descriptors=descriptors)
