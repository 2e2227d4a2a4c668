# Inserts facts about the classes that a question mentions before that question, and trains the model to answer from
# them in any phrasing. It has not been tested with a 7B or 13B model.
#   detinfuse fit --config ftbi_7b.yaml --config options/evidence.yaml
detection.evidence: true
training.evidence_examples: 3200
