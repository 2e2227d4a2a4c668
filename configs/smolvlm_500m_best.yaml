# smolvlm_best.yaml for SmolVLM-500M, whose language model is nearly three times as large.
# It needs no optional dependency.
#   detinfuse fit --config smolvlm_500m_best.yaml --train questions.csv
base: smolvlm_best.yaml
model:
  name: HuggingFaceTB/SmolVLM-500M-Instruct
