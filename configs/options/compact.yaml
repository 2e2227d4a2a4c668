# The detection text of smolvlm_best.yaml, for any recipe: positions in words, low-score classes listed as "maybe", and
# randomly removed detections during training. It has not been tested with a 7B or 13B model.
#   detinfuse fit --config ftbi_7b.yaml --config options/compact.yaml
detection:
  format: compact
  too_long: shorten
  maybe_above: 0.1
  noise: {dropout: 0.25, misses: 0.03}
