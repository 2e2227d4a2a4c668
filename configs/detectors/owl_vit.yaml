# OWL-ViT on the noun phrases of each question, which needs the extra `open-set`, or on init_args.classes.
# `calibrate` selected the threshold, by box F1 on OV-COCO's base classes in 300 images of COCO's val2017.
detection:
  objects:
    class_path: detinfuse.detection.OwlVit
    init_args: {model: google/owlvit-base-patch32}
    threshold: 0.15
