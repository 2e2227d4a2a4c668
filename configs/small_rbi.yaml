# Both stages of RBI on a laptop's CPU, with DINOv2-small as the vision encoder of SmolLM2-135M. It demonstrates the
# method, and does not produce a useful model.
#   detinfuse fit --config small_rbi.yaml --pretraining.data '[captions.json]' --train questions.csv
base: smolvlm_ftbi.yaml
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  vision_tower: facebook/dinov2-small
pretraining:
  batch_size: 32
  lora_lr: null
  projector_lr: 1.0e-3
  micro_batch_tokens: 640
  checkpoint_steps: 10
training:
  projector_lr: 2.0e-5
