# Table 14: FTBI trained again with YOLOv8, whose weights are yolov8x.pt under data_root.
#   detinfuse study --config table_14.yaml
aggregate: paper
arms:
  base_7b:
    recipe: base_7b.yaml
    published: LLaVA-1.5-7B
  ftbi_7b:
    recipe: ftbi_7b.yaml
    published: FTBI-7B
  ftbi_7b_yolo:
    recipe: ftbi_7b.yaml
    published: FTBI-7B-YOLOv8
    settings: {base: detectors/yolo.yaml}
