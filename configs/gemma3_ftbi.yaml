# ftbi_7b.yaml for Gemma 3 4B. Accept its licence on the hub first. It has not been tested with these weights.
#   detinfuse fit --config gemma3_ftbi.yaml --train questions.csv
base: ftbi_7b.yaml
model:
  name: google/gemma-3-4b-it
  billions: 4.3
detection:
  too_long: shorten
