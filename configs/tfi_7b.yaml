# Training-free infusion: LLaVA-1.5-7B with object detections and OCR text. It needs the extra `ocr`.
#   detinfuse test --config tfi_7b.yaml
base: [base_7b.yaml, detectors/dfine.yaml, detectors/paddle_ocr.yaml]
detection:
  # As in the paper. `fit` and `test` report how many sentences are dropped.
  too_long: drop
