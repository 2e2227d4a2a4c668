"""Views: fixed crops of an image. They augment training and magnify small objects."""

from typing import NamedTuple

import torch
from PIL import Image, ImageOps
from torch import Tensor
from torchvision.ops import box_area

# In training, a box is background in a view unless more than this fraction of its area is inside the view.
MIN_VISIBLE_FRACTION = 0.4
# A box is treated as truncated if it is within this fraction of the view's size from an edge inside the image.
EDGE_MARGIN = 0.01


class View(NamedTuple):
    """A rectangular crop of an image. Its field values are part of the feature cache's keys.

    All boxes have shape (n, 4): x1, y1, x2, y2 as fractions of the size of the image or of the view.

    Args:
        corners: x1, y1, x2, y2 of the crop as fractions of the image size.
        is_mirrored: Whether the crop is flipped horizontally.
    """

    corners: tuple[float, float, float, float] = (0, 0, 1, 1)
    is_mirrored: bool = False

    def crop_image(self, image: Image.Image, output_size: int) -> Image.Image:
        """Return this view of `image`, resized to a square of `output_size` pixels."""
        x1, y1, x2, y2 = self.corners
        pixel_box = (x1 * image.width, y1 * image.height, x2 * image.width, y2 * image.height)
        crop = image.resize((output_size, output_size), Image.Resampling.BICUBIC, pixel_box, reducing_gap=3)
        return ImageOps.mirror(crop) if self.is_mirrored else crop

    def _get_offset_and_size(self, boxes: Tensor) -> tuple[Tensor, Tensor]:
        """Return (x1, y1, x1, y1) and (width, height, width, height), with the dtype and device of `boxes`."""
        corners = boxes.new_tensor(self.corners)
        return corners[:2].repeat(2), (corners[2:] - corners[:2]).repeat(2)

    def _flip_if_mirrored(self, boxes: Tensor) -> Tensor:
        if not self.is_mirrored:
            return boxes
        x1, y1, x2, y2 = boxes.unbind(-1)
        return torch.stack([1 - x2, y1, 1 - x1, y2], -1)

    def to_view_coordinates(self, boxes: Tensor) -> tuple[Tensor, Tensor]:
        """Convert boxes from image coordinates, and clip them to the view.

        Returns:
            The clipped boxes, and whether each keeps more than `MIN_VISIBLE_FRACTION` of its area.
        """
        offset, size = self._get_offset_and_size(boxes)
        view_boxes = self._flip_if_mirrored((boxes - offset) / size)
        clipped_boxes = view_boxes.clamp(0, 1)
        return clipped_boxes, box_area(clipped_boxes) > MIN_VISIBLE_FRACTION * box_area(view_boxes)

    def to_image_coordinates(self, boxes: Tensor) -> Tensor:
        """Clip boxes to the view, and convert them from view coordinates."""
        offset, size = self._get_offset_and_size(boxes)
        return self._flip_if_mirrored(boxes.clamp(0, 1)) * size + offset

    def contains_boxes(self, boxes: Tensor) -> Tensor:
        """Return whether each box, in image coordinates, is inside the view by at least `EDGE_MARGIN`.

        An edge of the view that lies on the image border needs no margin.
        """
        corners = boxes.new_tensor(self.corners)
        _, size = self._get_offset_and_size(boxes)
        is_inside = (boxes - corners) * boxes.new_tensor([1, 1, -1, -1]) >= EDGE_MARGIN * size
        is_image_border = (corners == 0) | (corners == 1)
        return (is_inside | is_image_border).all(-1)


# No view is mirrored: flipping changes the class of an arrow or a letter, and class names do not reveal such cases.
BASE_VIEWS = (View(), View((0.1, 0.1, 0.9, 0.9)))
TILE_VIEWS = tuple(View((x, y, x + 0.6, y + 0.6)) for y in (0, 0.4) for x in (0, 0.4))
# The views of detectors that earlier releases trained.
MIRRORED_VIEWS = (
    View(),
    View(is_mirrored=True),
    *(tile._replace(is_mirrored=tile.corners[0] != tile.corners[1]) for tile in TILE_VIEWS),
)
