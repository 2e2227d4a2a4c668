# YOLOv8 with ultralytics' default threshold. It needs the extra `yolo` and a weights file.
detection:
  objects:
    class_path: detinfuse.detection.Yolo
    init_args:
      weights: ${data_root}/yolov8x.pt
    threshold: 0.25
