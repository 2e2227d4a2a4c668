# Grounding DINO on the noun phrases of each question, with the paper's thresholds. It needs the extra `open-set`.
detection:
  objects:
    class_path: detinfuse.detection.GroundingDino
    init_args: {model: IDEA-Research/grounding-dino-base, text_threshold: 0.25}
    threshold: 0.35
