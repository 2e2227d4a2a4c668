# Fine-tuning based infusion on a laptop's CPU, in under 6 GB of memory. It needs no optional dependency.
#   detinfuse fit --config smolvlm_ftbi.yaml --train questions.csv
base: smolvlm_tfi.yaml
model:
  lora: {rank: 16, alpha: 32, dropout: 0.0}
training:
  batch_size: 32
  lora_lr: 4.0e-4
  micro_batch_tokens: 640
  checkpoint_steps: 10
