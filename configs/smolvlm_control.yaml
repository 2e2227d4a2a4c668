# The control for smolvlm_best.yaml: the same fine-tuning without detections and without an arbiter.
#   detinfuse fit --config smolvlm_control.yaml --train questions.csv
base: smolvlm_best.yaml
detection: {in_training: false, in_testing: false}
arbiter: null
