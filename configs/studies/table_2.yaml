# Table 2: retraining based infusion.
#   detinfuse study --config table_2.yaml
aggregate: paper
arms:
  base_7b:
    recipe: base_7b.yaml
    published: LLaVA-1.5-7B
  rbi_7b:
    recipe: rbi_7b.yaml
    published: RBI-7B
  base_13b:
    recipe: base_13b.yaml
    published: LLaVA-1.5-13B
  rbi_13b:
    recipe: rbi_13b.yaml
    published: RBI-13B
