# rbi_7b.yaml with the 13B model. It needs a GPU with at least 40 GB, or several with --trainer.strategy fsdp.
#   detinfuse fit --config rbi_13b.yaml
base: rbi_7b.yaml
model:
  name: lmsys/vicuna-13b-v1.5
  billions: 13.4
