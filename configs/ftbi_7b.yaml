# Fine-tuning based infusion: one more epoch on LLaVA's instruction data, with LoRA and the settings of the paper's
# Table 7. The paper took 22 hours on four A100s. The batch size is global, so any number of GPUs gives the same run.
#   detinfuse fit --config ftbi_7b.yaml
base: tfi_7b.yaml
model:
  lora: {rank: 128, alpha: 256, dropout: 0.05}
training:
  data: ["${data_root}/llava_v1_5_mix665k.json"]
  batch_size: 128
  lora_lr: 2.0e-4
  # In a few text-only records, the first question exceeds 2,048 tokens. LLaVA computes no loss for them.
  skip_long_questions: true
  skip_unanswered: true
