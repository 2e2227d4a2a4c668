# Table 11: FTBI, tested with OCR only.
#   detinfuse study --config table_11.yaml
aggregate: paper
arms:
  ftbi_7b_without:
    recipe: ftbi_7b.yaml
    published: FTBI-7B w/o DI
    at_test: {detection.in_testing: false}
  ftbi_7b_ocr:
    recipe: ftbi_7b.yaml
    published: FTBI-7B-OCR
    at_test: {detection.objects: null}
  ftbi_13b_without:
    recipe: ftbi_13b.yaml
    published: FTBI-13B w/o DI
    at_test: {detection.in_testing: false}
  ftbi_13b_ocr:
    recipe: ftbi_13b.yaml
    published: FTBI-13B-OCR
    at_test: {detection.objects: null}
