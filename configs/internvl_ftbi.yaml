# ftbi_7b.yaml for InternVL3-8B. It has not been tested with these weights.
#   detinfuse fit --config internvl_ftbi.yaml --train questions.csv
base: ftbi_7b.yaml
model:
  name: OpenGVLab/InternVL3-8B-hf
  billions: 7.9
  # Up to six tiles and a thumbnail of the full image, with 256 tokens each.
  max_image_tokens: 1792
  max_length: 4096
detection:
  too_long: shorten
