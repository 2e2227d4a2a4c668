# Compares smolvlm_best.yaml with three baselines on free-form questions. It needs the extra `ocr`.
#   detinfuse study --config questions.yaml --train train.csv --benchmark custom=test.csv
settings:
  base: detectors/paddle_ocr.yaml
seeds: [0, 1, 2]
baseline: base
arms:
  base:
    recipe: smolvlm_base.yaml
  control:
    recipe: smolvlm_control.yaml
  ours:
    recipe: smolvlm_best.yaml
  detectors_alone:
    recipe: smolvlm_tfi.yaml
    settings: {testing.answer_with: detector}
