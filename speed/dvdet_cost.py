"""Measure a DVDet run's detection time per uncached image, against its untrained base detector."""

import argparse
import os
import tempfile
import time
from pathlib import Path

from detinfuse import load_config
from detinfuse.data.images import list_image_files, load_image
from detinfuse.detection import Dvdet, Picture
from detinfuse.utils.device import configure_allocator, select_device


def measure_detection_seconds(run_directory: Path, image_paths: list[str]) -> dict[str, float]:
    """Return each detector's mean time per image. They alternate, so that a change in load affects both."""
    configure_allocator()
    detectors = {"host": Dvdet(settings=load_config("dvdet_host.yaml").dvdet), "DVDet": Dvdet(run=str(run_directory))}
    warmup_input, *inputs = [Picture(load_image(path), path) for path in image_paths]
    mean_seconds = dict.fromkeys(detectors, 0.0)
    with tempfile.TemporaryDirectory() as directory:
        for name, detector in detectors.items():
            # Each detector has its own empty cache, so that neither reads the other's proposals.
            os.environ["DETINFUSE_CACHE"] = f"{directory}/{name}"
            detector.load(select_device())
            detector.detect([warmup_input])
        for detector_input in inputs:
            for name, detector in detectors.items():
                start_time = time.perf_counter()
                detector.detect([detector_input])
                mean_seconds[name] += (time.perf_counter() - start_time) / len(inputs)
    return mean_seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, help="a run of dvdet.yaml on COCO's classes")
    parser.add_argument("images", help="a directory of images")
    parser.add_argument("--count", type=int, default=16, help="the number of images to time, after one warmup image")
    arguments = parser.parse_args()
    seconds = measure_detection_seconds(arguments.run, list_image_files(arguments.images)[: arguments.count + 1])
    print(f"Detection per image: base detector {seconds['host']:.3f} s, DVDet {seconds['DVDet']:.3f} s")
    print(f"Ratio: {seconds['DVDet'] / seconds['host']:.2f}")


if __name__ == "__main__":
    main()
