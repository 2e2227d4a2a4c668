# The paper's strategies and their ablations on SmolVLM-256M, compared with our recipe. It needs the extra `ocr`.
#   detinfuse study --config infusion.yaml --train train.csv --benchmark custom=test.csv
settings:
  base: detectors/paddle_ocr.yaml
seeds: [0, 1, 2]
baseline: control
arms:
  base:
    recipe: smolvlm_base.yaml
    settings: {detection.texts: null}
  tfi:
    recipe: smolvlm_tfi.yaml
  control:
    recipe: smolvlm_control.yaml
  control_with_rehearsal:
    recipe: smolvlm_control.yaml
    settings: {training.rehearsal: 0.2}
  ftbi:
    recipe: smolvlm_ftbi.yaml
  # As in the paper's Tables 11 and 12, one detector is disabled at test time.
  ftbi_objects_only:
    recipe: smolvlm_ftbi.yaml
    seeds: [0]
    at_test: {detection.texts: null}
  ftbi_ocr_only:
    recipe: smolvlm_ftbi.yaml
    seeds: [0]
    at_test: {detection.objects: null}
  ours:
    recipe: smolvlm_best.yaml
  ours_objects_only:
    recipe: smolvlm_best.yaml
    seeds: [0]
    at_test: {detection.texts: null}
  ours_detectors_off:
    recipe: smolvlm_best.yaml
    at_test: {detection.in_testing: false}
  detectors_alone:
    recipe: smolvlm_tfi.yaml
    settings: {testing.answer_with: detector}
