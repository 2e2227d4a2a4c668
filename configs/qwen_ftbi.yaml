# The fine-tuning with detections of Table 13. Qwen2.5-VL replaces the paper's original Qwen-VL, which used 256 tokens
# per image. Unlike the paper's model, it is already instruction-tuned. It has not been tested with these weights.
#   detinfuse fit --config qwen_ftbi.yaml
base: ftbi_7b.yaml
model:
  name: Qwen/Qwen2.5-VL-7B-Instruct
  billions: 8.3
  max_image_tokens: 256
