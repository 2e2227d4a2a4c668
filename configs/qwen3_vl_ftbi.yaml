# ftbi_7b.yaml for Qwen3-VL-8B. It has not been tested with these weights.
#   detinfuse fit --config qwen3_vl_ftbi.yaml --train questions.csv
base: ftbi_7b.yaml
model:
  name: Qwen/Qwen3-VL-8B-Instruct
  billions: 8.8
detection:
  too_long: shorten
