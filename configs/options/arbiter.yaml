# Answers from the detections or with the base model where they are more accurate than the fine-tuned model. It works
# with any recipe that trains only LoRA. It has not been tested with a 7B or 13B model.
#   detinfuse fit --config ftbi_7b.yaml --config options/arbiter.yaml
arbiter: {held_back: 0.2}
