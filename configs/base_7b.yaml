# LLaVA-1.5-7B as published, without detection text, on the benchmarks of the paper's Table 4.
# It needs a GPU with 24 GB, and `detinfuse prepare --download`. It has not been tested with these weights.
#   detinfuse test --config base_7b.yaml
model:
  name: llava-hf/llava-1.5-7b-hf
  billions: 7.1
# At this model size the vision encoder is 1% of the computation, and caching its features would take hundreds of GB.
feature_store_gb: 0
testing:
  batch_tokens: 8192
  benchmarks:
    - vqav2=${data_root}/eval/vqav2
    - gqa_star=${data_root}/eval/gqa
    - textvqa=${data_root}/eval/textvqa
    - pope=${data_root}/eval/pope
    - mme=${data_root}/eval/MME
    - mmbench=${data_root}/eval/mmbench/mmbench_dev_20230712.tsv
    - mmbench_cn=${data_root}/eval/mmbench/mmbench_dev_cn_20231003.tsv
    - mm_vet=${data_root}/eval/mm-vet
    - seed=${data_root}/eval/seed_bench
