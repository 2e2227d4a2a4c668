# Section C.4: compressed text against the detectors' raw output. Each arm's run.json has its time by stage.
#   detinfuse study --config section_c4.yaml
recipe: ftbi_7b.yaml
settings:
  testing.benchmarks:
    - gqa=${data_root}/eval/gqa
    - textvqa=${data_root}/eval/textvqa
arms:
  objects_compressed:
    at_test: {detection.texts: null, detection.format: paper}
  objects_raw:
    at_test: {detection.texts: null, detection.format: raw}
  ocr_compressed:
    at_test: {detection.objects: null, detection.format: paper}
  ocr_raw:
    at_test: {detection.objects: null, detection.format: raw}
