# Table 3: RBI, tested without detection text.
#   detinfuse study --config table_3.yaml
aggregate: paper
arms:
  base_7b:
    recipe: base_7b.yaml
    published: LLaVA-1.5-7B
  rbi_7b_without:
    recipe: rbi_7b.yaml
    published: RBI-7B w/o DI
    at_test: {detection.in_testing: false}
  base_13b:
    recipe: base_13b.yaml
    published: LLaVA-1.5-13B
  rbi_13b_without:
    recipe: rbi_13b.yaml
    published: RBI-13B w/o DI
    at_test: {detection.in_testing: false}
