# PaddleOCR, with the paper's threshold for text regions. It needs the extra `ocr`. PP-OCRv6 replaces the paper's v2.
detection:
  texts:
    class_path: detinfuse.detection.PaddleOcr
    init_args: {box_threshold: 0.6}
