# Calibrated int8 for DETR's backbone and for the vision encoder, on an x86 CPU. It has no effect on a GPU.
#   detinfuse test --config smolvlm_tfi.yaml --config options/int8.yaml
model:
  vision_quantization: int8
detection:
  objects:
    init_args: {quantization: int8}
