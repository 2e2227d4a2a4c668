# Table 9: the 7B models, tested without detection text.
#   detinfuse study --config table_9.yaml
aggregate: paper
arms:
  base_7b:
    recipe: base_7b.yaml
    published: LLaVA-1.5-7B
  rbi_7b_without:
    recipe: rbi_7b.yaml
    published: RBI-7B w/o DI
    at_test: {detection.in_testing: false}
  ftbi_7b_without:
    recipe: ftbi_7b.yaml
    published: FTBI-7B w/o DI
    at_test: {detection.in_testing: false}
  ftbi_7b:
    recipe: ftbi_7b.yaml
    published: FTBI-7B
