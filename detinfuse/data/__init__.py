"""Images, detections, question tables and box annotations: their types, and readers for their file formats."""
