# Table 5: the detector is replaced by Grounding DINO after training.
#   detinfuse study --config table_5.yaml
settings:
  testing.benchmarks:
    - vqav2=${data_root}/eval/vqav2
    - gqa_star=${data_root}/eval/gqa
    - pope=${data_root}/eval/pope
    - mm_vet=${data_root}/eval/mm-vet
    - seed=${data_root}/eval/seed_bench
arms:
  tfi_7b:
    recipe: tfi_7b.yaml
    published: TFI-7B Grounding DINO
    at_test: {base: detectors/grounding_dino.yaml}
  ftbi_7b:
    recipe: ftbi_7b.yaml
    published: FTBI-7B Grounding DINO
    at_test: {base: detectors/grounding_dino.yaml}
