# Both stages of RBI on a laptop's CPU, with CLIP ViT-B/32 as the vision encoder. Its batch sizes suit about a thousand
# conversations.
#   detinfuse fit --config small_rbi_clip.yaml --pretraining.data '[captions.json]' --train questions.csv
base: small_rbi.yaml
model:
  vision_tower: laion/CLIP-ViT-B-32-laion2B-s34B-b79K
pretraining:
  batch_size: 16
training:
  batch_size: 8
  lora_lr: 6.0e-4
