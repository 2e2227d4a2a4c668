# DVDet's base detector, which is the baseline for dvdet.yaml: CLIP classifies DETR's boxes by the class names alone.
#   detinfuse test --config dvdet_host.yaml --benchmark ov_coco=instances.json
detection:
  objects:
    class_path: detinfuse.detection.Dvdet
dvdet:
  host:
    model: laion/CLIP-ViT-B-32-laion2B-s34B-b79K
    # DETR was trained on all 80 of COCO's classes, which include OV-COCO's novel ones.
    proposals:
      class_path: detinfuse.detection.TransformersDetector
      init_args: {model: facebook/detr-resnet-50, precision: auto}
      threshold: 0.5
    open_set_model: google/owlvit-base-patch32
    has_background_classes: true
    crop_size: 128
  top_n: 0
  temperature: 2
  classes_per_box: 3
