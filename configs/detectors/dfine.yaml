# D-FINE replaces the paper's DINO, which no installable package provides. It has not been tested with these weights,
# so the threshold is the default of transformers' post-processing, and is not calibrated.
detection:
  objects:
    class_path: detinfuse.detection.TransformersDetector
    init_args: {model: ustc-community/dfine-xlarge-coco}
    threshold: 0.5
