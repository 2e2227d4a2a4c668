"""Inference without a Trainer: predictors, `Assistant`, benchmark evaluation, and the OpenAI-compatible server."""
