"""A user-defined detector for tests. It detects pure red, green and blue regions, and logs each image's path."""

import os

import numpy as np

from detinfuse.detection import Detections, Detector

COLOURS = {"red": (255, 0, 0), "green": (0, 255, 0), "blue": (0, 0, 255)}


class ColourDetector(Detector):
    """Returns `copies` identical boxes for each colour in the image, labeled "<colour> <noun>"."""

    has_vectors = True

    def __init__(self, noun="square", copies=1):
        self.noun = noun
        self.copies = copies

    def vector_size(self):
        return 3

    def detect(self, inputs):
        return [self._detect_image(detector_input) for detector_input in inputs]

    def _detect_image(self, detector_input):
        with open(os.environ["DETECTOR_LOG"], "a") as log:  # noqa: PTH123
            print(detector_input.path, file=log)
        pixels = np.asarray(detector_input.image).astype(int)
        labels = []
        boxes = []
        vectors = []
        for name, colour in COLOURS.items():
            rows, columns = np.nonzero(np.abs(pixels - colour).max(-1) < 40)
            if len(rows):
                labels += [f"{name} {self.noun}"] * self.copies
                boxes += [[columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]] * self.copies
                vectors += [np.divide(colour, 255)] * self.copies
        vectors = np.reshape(vectors, (-1, 3)) if self.wants_vectors else None
        return Detections.from_pixels(labels, [0.8] * len(labels), boxes, detector_input.image.size, vectors)
