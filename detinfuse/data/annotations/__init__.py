"""Readers and writers of box annotations in the formats of datasets and annotation tools, and their splits."""

from detinfuse.data.annotations.dataset import AnnotatedImage, BoxDataset
from detinfuse.data.annotations.reading import contains_box_annotations, read_box_dataset

__all__ = ["AnnotatedImage", "BoxDataset", "contains_box_annotations", "read_box_dataset"]
