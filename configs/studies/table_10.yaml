# Table 10: the 13B models, tested without detection text.
#   detinfuse study --config table_10.yaml
aggregate: paper
arms:
  base_13b:
    recipe: base_13b.yaml
    published: LLaVA-1.5-13B
  rbi_13b_without:
    recipe: rbi_13b.yaml
    published: RBI-13B w/o DI
    at_test: {detection.in_testing: false}
  ftbi_13b_without:
    recipe: ftbi_13b.yaml
    published: FTBI-13B w/o DI
    at_test: {detection.in_testing: false}
  ftbi_13b:
    recipe: ftbi_13b.yaml
    published: FTBI-13B
