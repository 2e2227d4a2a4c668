# The paper's DINO with the paper's threshold, from a COCO results file. docs/detectors.md explains how to create it.
detection:
  objects:
    class_path: detinfuse.detection.CocoResults
    init_args:
      results: ${data_root}/detections/dino.json
      images: ${data_root}/detections/images.json
      categories: ${data_root}/detections/categories.json
    threshold: 0.3
