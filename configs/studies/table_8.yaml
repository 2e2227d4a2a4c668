# Table 8: the same fine-tuning without detection text, which is the control.
#   detinfuse study --config table_8.yaml
aggregate: paper
arms:
  control_7b:
    recipe: ftbi_7b.yaml
    published: FTBI-7B-T w/o DI
    settings: {detection.in_training: false, detection.in_testing: false}
  ftbi_7b:
    recipe: ftbi_7b.yaml
    published: FTBI-7B
  control_13b:
    recipe: ftbi_13b.yaml
    published: FTBI-13B-T w/o DI
    settings: {detection.in_training: false, detection.in_testing: false}
  ftbi_13b:
    recipe: ftbi_13b.yaml
    published: FTBI-13B
