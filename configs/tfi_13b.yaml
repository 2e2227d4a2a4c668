# tfi_7b.yaml with the 13B model. It needs a GPU with 40 GB.
#   detinfuse test --config tfi_13b.yaml
base: tfi_7b.yaml
model:
  name: llava-hf/llava-1.5-13b-hf
  billions: 13.4
