"""The vision-language model: families, prompts, shared-prefix packing, attention, generation and LoRA."""
