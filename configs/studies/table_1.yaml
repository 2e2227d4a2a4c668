# Table 1: training-free infusion.
#   detinfuse study --config table_1.yaml
aggregate: paper
arms:
  base_7b:
    recipe: base_7b.yaml
    published: LLaVA-1.5-7B
  tfi_7b:
    recipe: tfi_7b.yaml
    published: TFI-7B
  base_13b:
    recipe: base_13b.yaml
    published: LLaVA-1.5-13B
  tfi_13b:
    recipe: tfi_13b.yaml
    published: TFI-13B
