# Fine-tunes LLaVA-1.5-7B on a few hundred rows of your data, on one GPU with 24 GB. These settings are an untested
# starting point.
#   detinfuse fit --config ftbi_7b_small_data.yaml --train questions/train.csv
base: [base_7b.yaml, detectors/dfine.yaml]
feature_store_gb: 5
model:
  lora: {rank: 16, alpha: 32, dropout: 0.05}
training:
  epochs: 3
  batch_size: 16
  lora_lr: 1.0e-4
  checkpoint_steps: 20
testing:
  benchmarks: []
