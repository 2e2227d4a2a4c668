"""The Gradio demo: an image, its boxes and detection text, and the answers with and without detections."""
