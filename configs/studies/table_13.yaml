# Table 13, with Qwen2.5-VL instead of Qwen-VL. The first two arms share a checkpoint.
#   detinfuse study --config table_13.yaml
aggregate: paper
recipe: qwen_ftbi.yaml
arms:
  tuned:
    published: Qwen-VL-IT
    settings: {detection.in_training: false, detection.in_testing: false}
  tuned_tfi:
    published: Qwen-VL-IT-TFI
    settings: {detection.in_training: false}
  tuned_with_detections:
    published: Qwen-VL-IT-RBI
