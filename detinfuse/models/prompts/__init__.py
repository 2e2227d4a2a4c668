"""Prompt construction: detections to text, and conversations to token IDs and loss masks."""
