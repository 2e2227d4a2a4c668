"""Merging the proposals of an image's views into one box for each object."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torchvision.ops import batched_nms, box_iou

from detinfuse.detection.dvdet.views import View
from detinfuse.detection.owl_vit import NMS_IOU

# Proposals and merged boxes must exceed this score.
MIN_SCORE = 0.02
# Merged boxes with a higher IoU are one object, even if their classes differ. The lower score is halved.
DUPLICATE_IOU = 0.7
MAX_CLASSES_PER_PROPOSAL = 3
# Clustering is quadratic in the number of proposals, so only this many may score under `MergeRules.pruning_score`.
MIN_PROPOSAL_COUNT = 500


class MergeRules(NamedTuple):
    """How proposals become scored boxes. A detector's threshold is valid only under its own rules.

    Args:
        best_view_weight: The weight of the best view's score in a box's score. The remaining weight goes to the mean
            score of the views that contain the box.
        soft_nms_sigma: A score is multiplied by exp(-IoU² / sigma), with the box's highest IoU with a better box of
            its class. None leaves the scores unchanged.
        pruning_score: Proposals under this score are dropped, except for the best `MIN_PROPOSAL_COUNT` of an image.
    """

    best_view_weight: float
    soft_nms_sigma: float | None
    pruning_score: float


SOFT_NMS_RULES = MergeRules(best_view_weight=0.25, soft_nms_sigma=0.5, pruning_score=0.1)
# The rules of detectors that earlier releases trained.
HARD_NMS_RULES = MergeRules(best_view_weight=0.5, soft_nms_sigma=None, pruning_score=0.0)


class MergedBoxes(NamedTuple):
    """One box for each of n detected objects.

    Args:
        boxes: Shape (n, 4), in image coordinates.
        class_ids: Shape (n,).
        scores: Shape (n,).
        proposal_indices: Shape (n,): each object's best proposal, as an index into the proposals of all views.
    """

    boxes: Tensor
    class_ids: Tensor
    scores: Tensor
    proposal_indices: Tensor


def merge_view_boxes(views: Sequence[View], boxes: Tensor, scores: Tensor, rules: MergeRules) -> MergedBoxes:
    """Cluster the proposals of all views by object, and fuse each cluster into one box.

    The fused box is the mean of the cluster's boxes, weighted by their squared scores. Proposals that their
    view truncates are dropped.

    Args:
        boxes: Shape (views, proposals, 4), in view coordinates.
        scores: Shape (views, proposals, classes).
    """
    proposal_count = boxes.shape[1]
    boxes = torch.stack([view.to_image_coordinates(view_boxes) for view, view_boxes in zip(views, boxes, strict=True)])
    is_contained = torch.stack([view.contains_boxes(view_boxes) for view, view_boxes in zip(views, boxes, strict=True)])
    top_scores = scores.topk(min(MAX_CLASSES_PER_PROPOSAL, scores.shape[-1])).values
    is_candidate = (scores > MIN_SCORE) & (scores >= top_scores[..., -1:]) & is_contained[..., None]
    best_scores = scores.masked_fill(~is_candidate, 0).flatten().topk(min(MIN_PROPOSAL_COUNT, scores.numel())).values
    is_candidate &= scores >= best_scores[-1].clamp(max=rules.pruning_score)
    view_indices, indices_in_view, class_ids = torch.where(is_candidate)
    proposal_indices = view_indices * proposal_count + indices_in_view
    boxes = boxes[view_indices, indices_in_view]
    scores = scores[view_indices, indices_in_view, class_ids]

    # Each box that survives NMS starts a cluster. Other boxes join the one of their class with the highest IoU.
    kept = batched_nms(boxes, scores, class_ids, NMS_IOU)
    if not len(kept):
        return MergedBoxes(boxes, class_ids, scores, proposal_indices)
    is_same_class = class_ids[:, None] == class_ids[kept]
    cluster_ids = box_iou(boxes, boxes[kept]).nan_to_num(1).masked_fill(~is_same_class, 0).argmax(1)
    cluster_ids[kept] = torch.arange(len(kept), device=cluster_ids.device)

    weights = scores[:, None] ** 2
    weighted_sums = boxes.new_zeros(len(kept), 5).index_add_(0, cluster_ids, torch.cat([boxes * weights, weights], 1))
    fused_boxes = weighted_sums[:, :4] / weighted_sums[:, 4:]

    view_scores = scores.new_zeros(len(kept) * len(views))
    view_scores.scatter_reduce_(0, cluster_ids * len(views) + view_indices, scores, "amax")
    view_scores = view_scores.view(len(kept), len(views))
    is_in_view = torch.stack([view.contains_boxes(fused_boxes) for view in views], 1) | (view_scores > 0)
    mean_scores = view_scores.sum(1) / is_in_view.sum(1)
    fused_scores = rules.best_view_weight * view_scores.amax(1) + (1 - rules.best_view_weight) * mean_scores

    is_duplicate = _find_duplicates(views, fused_boxes, class_ids[kept], fused_scores, view_indices[kept])
    fused_scores = torch.where(is_duplicate, fused_scores / 2, fused_scores)
    if rules.soft_nms_sigma:
        fused_scores = _apply_soft_nms(fused_boxes, class_ids[kept], fused_scores, rules.soft_nms_sigma)
    return MergedBoxes(fused_boxes, class_ids[kept], fused_scores, proposal_indices[kept])


def _apply_soft_nms(boxes: Tensor, class_ids: Tensor, scores: Tensor, sigma: float) -> Tensor:
    """Return the scores after Gaussian Soft-NMS (Bodla et al., 2017), in one step with each box's largest overlap."""
    has_lower_score = (scores[:, None] < scores) & (class_ids[:, None] == class_ids)
    max_iou = box_iou(boxes, boxes).nan_to_num(0).masked_fill(~has_lower_score, 0).amax(1)
    return scores * torch.exp(-(max_iou**2) / sigma)


def _find_duplicates(
    views: Sequence[View], boxes: Tensor, class_ids: Tensor, scores: Tensor, view_indices: Tensor
) -> Tensor:
    """Return whether each fused box shows the same object as a higher-scoring one.

    Args:
        view_indices: The view of each box's best proposal, shape (n,).
    """
    is_duplicate = ((box_iou(boxes, boxes) > DUPLICATE_IOU) & (scores[:, None] < scores)).any(1)
    # The box of a truncated object can end just before its tile's edge, and so pass `contains_boxes`. It then
    # matches the visible part of a higher-scoring box of the same class.
    for view_index, view in enumerate(views):
        in_view = torch.where(view_indices == view_index)[0]
        truncated = torch.where(~view.contains_boxes(boxes))[0]
        visible_parts = view.to_image_coordinates(view.to_view_coordinates(boxes[truncated])[0])
        is_visible_part = box_iou(boxes[in_view], visible_parts) > DUPLICATE_IOU
        has_lower_score = scores[in_view, None] < scores[truncated]
        is_same_class = class_ids[in_view, None] == class_ids[truncated]
        is_duplicate[in_view] |= (is_visible_part & has_lower_score & is_same_class).any(1)
    return is_duplicate
