# Retraining based infusion: repeats both of LLaVA's training stages from CLIP and Vicuna, with detection text in each.
#   detinfuse fit --config rbi_7b.yaml
base: ftbi_7b.yaml
model:
  name: lmsys/vicuna-7b-v1.5
  vision_tower: openai/clip-vit-large-patch14-336
  billions: 7.1
pretraining:
  data: ["${data_root}/LLaVA-Pretrain/blip_laion_cc_sbu_558k.json"]
  batch_size: 256
  lora_lr: null
  projector_lr: 1.0e-3
training:
  projector_lr: 2.0e-5
