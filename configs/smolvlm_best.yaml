# The best settings that we found for SmolVLM-256M. It needs no optional dependency. docs/results.md has its scores.
#   detinfuse fit --config smolvlm_best.yaml --train questions.csv
base: [smolvlm_ftbi.yaml, options/compact.yaml, options/evidence.yaml, options/arbiter.yaml]
training:
  batch_size: 16
  lora_lr: 1.0e-3
