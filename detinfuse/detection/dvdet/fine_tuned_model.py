"""DVDet with trainable OWL-ViT heads: DETR's matching and losses on each view, and inference over all views."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, logsigmoid
from torchvision.ops import box_area, box_iou, generalized_box_iou, generalized_box_iou_loss

from detinfuse.config.dvdet import DvdetConfig
from detinfuse.data.annotations.dataset import AnnotatedImage
from detinfuse.data.box_matching import MATCH_IOU
from detinfuse.data.detections import Detections
from detinfuse.data.images import ImageInfo
from detinfuse.detection.dvdet.descriptor_bank import DescriptorBank
from detinfuse.detection.dvdet.heads import DetectionHeads, VisionEncoderHost
from detinfuse.detection.dvdet.hosts import Regions
from detinfuse.detection.dvdet.model import DvdetModel, LossOutput
from detinfuse.detection.dvdet.view_merging import HARD_NMS_RULES, MIN_SCORE, SOFT_NMS_RULES, merge_view_boxes
from detinfuse.detection.dvdet.views import MIRRORED_VIEWS, View
from detinfuse.runs.migration import UNMIRRORED_KEY, was_trained_on_mirrored_views
from detinfuse.utils.distributed import DistributedContext

# DETR's box weights, for both the loss and the matching cost. The classification loss has weight 1.
L1_WEIGHT = 5.0
GIOU_WEIGHT = 2.0
CLASS_COST_WEIGHT = 2
FOCAL_ALPHA = 0.25
# One-to-many matching converges faster than one-to-one. `merge_view_boxes` removes the resulting duplicates.
PATCHES_PER_BOX = 3
# The candidates for matching: a view's top-scoring patches, and the patches nearest to each box's center.
TOP_SCORING_PATCH_COUNT = 48
NEAREST_PATCH_COUNT = 9
VIEW_COUNT_KEY = "view_count"
SOFT_NMS_KEY = "uses_soft_nms"


class Assignment(NamedTuple):
    """The n patches of one view that receive a loss: first the m matched patches, then the hard negatives.

    Args:
        patch_indices: Shape (n,).
        proposals: The boxes that these patches predict, without gradient, shape (n, 4).
        target_boxes: The ground-truth box of each matched patch in view coordinates, shape (m, 4).
        target_class_ids: Shape (m,).
    """

    patch_indices: Tensor
    proposals: Tensor
    target_boxes: Tensor
    target_class_ids: Tensor


class FineTunedModel(DvdetModel):
    """A `DvdetModel` that also trains `DetectionHeads` on the frozen vision encoder's output.

    Attributes:
        view_count: A scalar buffer. `detect` uses at most this many of the host's views, and training uses all. It is
            None if the loaded weights predate view selection.
    """

    host: VisionEncoderHost
    view_count: Tensor | None
    # The buffers named UNMIRRORED_KEY and SOFT_NMS_KEY. Only their presence in a state dict matters.
    is_unmirrored: Tensor | None
    uses_soft_nms: Tensor | None

    def __init__(self, config: DvdetConfig, host: VisionEncoderHost, descriptor_bank: DescriptorBank) -> None:
        super().__init__(config, host, descriptor_bank)
        self.heads = DetectionHeads(host, len(descriptor_bank.classes))
        self.register_buffer(UNMIRRORED_KEY, torch.ones(1))
        self.register_buffer(SOFT_NMS_KEY, torch.ones(1))
        self.register_buffer(VIEW_COUNT_KEY, torch.tensor(len(host.views)))
        self.register_load_state_dict_pre_hook(FineTunedModel._restore_rules)

    def restore_stored_rules(self, tensor_names: Collection[str], prefix: str = "") -> None:
        """Use the views and merge rules of the release that stored these tensors, and only its buffers."""
        if was_trained_on_mirrored_views(tensor_names, prefix):
            self.host.views = MIRRORED_VIEWS[: len(self.host.views)]
            self.is_unmirrored = None
        if prefix + VIEW_COUNT_KEY not in tensor_names:
            self.view_count = None
        if prefix + SOFT_NMS_KEY not in tensor_names:
            self.uses_soft_nms = None

    def _restore_rules(self, state_dict: dict[str, Tensor], prefix: str, *_: Any) -> None:
        self.restore_stored_rules(state_dict, prefix)

    def get_class_vectors(self) -> Tensor:
        return self.heads.class_vectors

    def compute_losses(
        self, image_views: Sequence[tuple[AnnotatedImage, int]], base_class_count: int
    ) -> list[LossOutput]:
        """Compute the loss of each (image, view index) pair.

        A pass without gradients over all patches selects those to train. Only they are recomputed with gradients,
        because the focal loss gives the other patches a negligible gradient.
        """
        if not image_views:
            return []
        tokens = self.host.encode_views([(image.image, view_index) for image, view_index in image_views])
        with torch.no_grad():
            all_patch_features, all_regions = self.heads(tokens, with_boxes=False)
            assignments = [
                self._assign_targets(image, self.host.views[view_index], all_patch_features[index], all_regions[index])
                for index, (image, view_index) in enumerate(image_views)
            ]

        patch_counts = [len(assignment.patch_indices) for assignment in assignments]
        match_counts = [len(assignment.target_boxes) for assignment in assignments]
        patch_indices = torch.cat([assignment.patch_indices for assignment in assignments])
        batch_indices = torch.arange(len(image_views)).repeat_interleave(torch.tensor(patch_counts))
        is_matched = torch.cat(
            [torch.arange(len(assignment.patch_indices)) < len(assignment.target_boxes) for assignment in assignments]
        )
        patch_tokens = tokens[batch_indices, 1 + patch_indices]
        patch_features = self.heads.compute_patch_features(patch_tokens, tokens[batch_indices, 0])
        boxes = self.heads.predict_boxes(patch_features[is_matched], patch_indices[is_matched]).split(match_counts)
        features, shifts, scales = (
            tensor.split(patch_counts) for tensor in self.heads.compute_class_features(patch_features)
        )

        outputs = []
        for index, (image, view_index) in enumerate(image_views):
            assignment = assignments[index]
            objectness = torch.ones_like(shifts[index])
            regions = Regions(all_regions[index].grid, assignment.proposals, shifts[index], scales[index], objectness)
            logits, selection = self.compute_logits(image.image, features[index], regions)
            logits = logits[:, :base_class_count]
            view = self.host.views[view_index]
            is_in_crowd = self._compute_crowd_mask(assignment.proposals, image.crowds, view, base_class_count)
            loss = _compute_detection_loss(logits, boxes[index], assignment, is_in_crowd)
            class_ids = assignment.target_class_ids
            matched_rows = torch.arange(len(class_ids))
            descriptor_indices = selection.descriptor_indices[matched_rows, class_ids]
            outputs.append(LossOutput(loss, class_ids, logits[matched_rows].argmax(-1), descriptor_indices))
        return outputs

    def _assign_targets(
        self, image: AnnotatedImage, view: View, patch_features: Tensor, regions: Regions
    ) -> Assignment:
        """Match the ground-truth boxes that are visible in `view` to patches, and select the hard negatives."""
        boxes, class_ids = self._build_targets(image.boxes)
        boxes, is_visible = view.to_view_coordinates(boxes)
        boxes = boxes[is_visible]
        class_ids = class_ids[is_visible]

        logits, _ = self.classify_proposals(image.image, regions, slice(None))
        patch_count = len(patch_features)
        top_count = min(TOP_SCORING_PATCH_COUNT + PATCHES_PER_BOX * len(boxes), patch_count)
        top_patches = logits.amax(1).topk(top_count).indices
        center_distances = torch.cdist(boxes.view(-1, 2, 2).mean(1), regions.boxes.view(-1, 2, 2).mean(1))
        nearest_patches = center_distances.topk(min(NEAREST_PATCH_COUNT, patch_count), largest=False).indices
        candidates = torch.cat([top_patches, nearest_patches.flatten()]).unique()

        proposals = self.heads.predict_boxes(patch_features[candidates], candidates)
        matched_rows, box_indices = _match_proposals(logits[candidates], proposals, boxes, class_ids)
        is_hard_negative = torch.isin(candidates, top_patches).index_fill(0, matched_rows, False)
        rows = torch.cat([matched_rows, torch.where(is_hard_negative)[0]])
        return Assignment(candidates[rows], proposals[rows], boxes[box_indices], class_ids[box_indices])

    def _compute_crowd_mask(self, proposals: Tensor, crowds: Detections, view: View, base_class_count: int) -> Tensor:
        """Return whether each proposal lies in a crowd region of each class, shape (proposals, base_class_count)."""
        crowd_boxes, class_ids = self._build_targets(crowds)
        crowd_boxes, _ = view.to_view_coordinates(crowd_boxes)
        top_left = proposals[:, None, :2].maximum(crowd_boxes[:, :2])
        bottom_right = proposals[:, None, 2:].minimum(crowd_boxes[:, 2:])
        intersection = (bottom_right - top_left).clamp(min=0).prod(-1)
        is_inside = intersection >= MATCH_IOU * box_area(proposals)[:, None]
        one_hot_classes = torch.eye(base_class_count, device=proposals.device)[class_ids]
        return is_inside.float() @ one_hot_classes > 0

    def detect(self, image_info: ImageInfo, image: Image.Image | None = None) -> Detections:
        view_count = len(self.host.views)
        if self.view_count is not None:
            view_count = min(view_count, int(self.view_count))
        return self.detect_with_view_counts(image_info, [view_count], image)[view_count]

    @torch.no_grad()
    def detect_with_view_counts(
        self, image_info: ImageInfo, view_counts: Collection[int], image: Image.Image | None = None
    ) -> dict[int, Detections]:
        """Return for each n in `view_counts` the detections in the host's first n views. Each view is encoded once."""
        view_indices = range(max(view_counts))
        image_views = [(image_info, view_index) for view_index in view_indices]
        self.host.cache_views(image_views, DistributedContext(self.host.device), image)
        _, all_regions = self.heads(self.host.encode_views(image_views, image))
        outputs = [self.classify_proposals(image_info, regions, slice(None)) for regions in all_regions]
        boxes = torch.stack([regions.boxes for regions in all_regions])
        scores = torch.stack([logits for logits, _ in outputs]).sigmoid()
        all_descriptor_indices = torch.cat([selection.descriptor_indices for _, selection in outputs])
        rules = HARD_NMS_RULES if self.uses_soft_nms is None else SOFT_NMS_RULES
        detections_by_count = {}
        for count in view_counts:
            merged = merge_view_boxes(self.host.views[:count], boxes[:count], scores[:count], rules)
            descriptor_indices = all_descriptor_indices[merged.proposal_indices, merged.class_ids]
            detections = self._build_detections(merged.boxes, merged.class_ids, merged.scores, descriptor_indices)
            detections_by_count[count] = detections.filter_by_score(MIN_SCORE)
        return detections_by_count


def _compute_detection_loss(logits: Tensor, boxes: Tensor, assignment: Assignment, is_in_crowd: Tensor) -> Tensor:
    """Sum one view's quality focal loss, L1 loss and GIoU loss.

    Args:
        logits: The logits of the assigned patches, shape (n, base classes).
        boxes: The predicted boxes of the matched patches, shape (m, 4).
        is_in_crowd: Shape (n, base classes). Negatives in a crowd are ignored, because its objects are not annotated.
    """
    target_boxes = assignment.target_boxes
    # A matched patch's target score is the IoU of its predicted box with the ground truth.
    target_scores = torch.zeros_like(logits)
    matched_iou = box_iou(boxes.detach(), target_boxes).diagonal()
    target_scores[torch.arange(len(boxes)), assignment.target_class_ids] = matched_iou
    loss_mask = (target_scores > 0) | ~is_in_crowd
    cross_entropy = binary_cross_entropy_with_logits(logits, target_scores, reduction="none")
    focal_loss = (cross_entropy * (logits.sigmoid() - target_scores) ** 2 * loss_mask).sum()
    l1_loss = L1_WEIGHT * (boxes - target_boxes).abs().sum()
    giou_loss = GIOU_WEIGHT * generalized_box_iou_loss(boxes, target_boxes).sum()
    return focal_loss + (l1_loss + giou_loss)


def _match_proposals(logits: Tensor, proposals: Tensor, boxes: Tensor, class_ids: Tensor) -> tuple[Tensor, Tensor]:
    """Match each ground-truth box to up to `PATCHES_PER_BOX` proposals, by the Hungarian algorithm on DETR's cost.

    Returns:
        The indices of the matched proposals, and for each the index of its box.
    """
    from scipy.optimize import linear_sum_assignment

    target_logits = logits[:, class_ids]
    negative_cost = -(1 - FOCAL_ALPHA) * target_logits.sigmoid() ** 2 * logsigmoid(-target_logits)
    positive_cost = -FOCAL_ALPHA * (-target_logits).sigmoid() ** 2 * logsigmoid(target_logits)
    cost = (
        CLASS_COST_WEIGHT * (positive_cost - negative_cost)
        + L1_WEIGHT * torch.cdist(proposals, boxes, 1)
        - GIOU_WEIGHT * generalized_box_iou(proposals, boxes)
    )
    box_count = max(len(boxes), 1)
    matches_per_box = min(PATCHES_PER_BOX, max(len(proposals) // box_count, 1))
    rows, columns = linear_sum_assignment(cost.nan_to_num().repeat(1, matches_per_box).cpu())
    return torch.from_numpy(rows).to(logits.device), torch.from_numpy(columns % box_count).to(logits.device)
