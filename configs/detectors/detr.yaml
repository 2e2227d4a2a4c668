# DETR, for COCO's 80 classes. `calibrate` selected the threshold, by box F1 on 300 images of COCO's val2017.
detection:
  objects:
    class_path: detinfuse.detection.TransformersDetector
    init_args: {model: facebook/detr-resnet-50, precision: auto}
    threshold: 0.9
