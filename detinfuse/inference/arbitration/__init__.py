"""Selects the source of each answer: the boxes, the fine-tuned model, or the base model with its adapter disabled."""
