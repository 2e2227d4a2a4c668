# Table 17: VALSE.
#   detinfuse study --config table_17.yaml
settings:
  testing.benchmarks:
    - valse=${data_root}/eval/valse
arms:
  base_7b:
    recipe: base_7b.yaml
  ftbi_7b:
    recipe: ftbi_7b.yaml
