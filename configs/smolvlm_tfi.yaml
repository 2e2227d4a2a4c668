# Training-free infusion on a laptop's CPU: SmolVLM-256M with DETR's detections. It needs no optional dependency.
#   detinfuse test --config smolvlm_tfi.yaml --benchmark custom=questions.csv
base: [smolvlm_base.yaml, detectors/detr.yaml]
