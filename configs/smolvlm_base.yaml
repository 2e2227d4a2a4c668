# SmolVLM-256M's published weights, with one tile per image and without detection text, for a laptop's CPU.
#   detinfuse test --config smolvlm_base.yaml --benchmark custom=questions.csv
model:
  name: HuggingFaceTB/SmolVLM-256M-Instruct
testing:
  benchmarks: ["custom:samples=${sample:test}"]
