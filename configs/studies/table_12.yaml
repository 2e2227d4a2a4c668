# Table 12: FTBI, tested with objects only.
#   detinfuse study --config table_12.yaml
aggregate: paper
arms:
  ftbi_7b_without:
    recipe: ftbi_7b.yaml
    published: FTBI-7B w/o DI
    at_test: {detection.in_testing: false}
  ftbi_7b_objects:
    recipe: ftbi_7b.yaml
    published: FTBI-7B-DINO
    at_test: {detection.texts: null}
  ftbi_13b_without:
    recipe: ftbi_13b.yaml
    published: FTBI-13B w/o DI
    at_test: {detection.in_testing: false}
  ftbi_13b_objects:
    recipe: ftbi_13b.yaml
    published: FTBI-13B-DINO
    at_test: {detection.texts: null}
