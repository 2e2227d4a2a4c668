# Table 15: the detectors' output vectors instead of text. For MME, the paper reports only the cognition score.
#   detinfuse study --config table_15.yaml
recipe: rbi_7b.yaml
settings:
  testing.benchmarks:
    - vqav2=${data_root}/eval/vqav2
    - textvqa=${data_root}/eval/textvqa
    - mme=${data_root}/eval/MME
    - pope=${data_root}/eval/pope
arms:
  text:
    published: RBI-7B
  mlp:
    published: RBI-7B MLP
    settings: {detection.feeding: mlp}
  cross_attention:
    published: RBI-7B cross-attention
    settings: {detection.feeding: cross_attention}
