# ftbi_7b.yaml with the 13B model. It needs a GPU with at least 40 GB, or several with --trainer.strategy fsdp.
#   detinfuse fit --config ftbi_13b.yaml
base: ftbi_7b.yaml
model:
  name: llava-hf/llava-1.5-13b-hf
  billions: 13.4
