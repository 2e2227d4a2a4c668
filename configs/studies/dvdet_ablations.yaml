# The ablations in the supplement of DVDet's paper. `full` has dvdet.top_n 5 and dvdet.keep 5.
#   detinfuse study --config dvdet_ablations.yaml --train train/instances.json --benchmark ov_coco=test/instances.json
recipe: dvdet.yaml
arms:
  full: {}
  no_descriptors:
    settings: {dvdet.top_n: 0}
  n_1:
    settings: {dvdet.top_n: 1}
  n_3:
    settings: {dvdet.top_n: 3}
  n_10:
    settings: {dvdet.top_n: 10}
  n_15:
    settings: {dvdet.top_n: 15}
  keep_1:
    settings: {dvdet.keep: 1}
  keep_3:
    settings: {dvdet.keep: 3}
  keep_10:
    settings: {dvdet.keep: 10}
  keep_15:
    settings: {dvdet.keep: 15}
  gamma_0.9:
    settings: {dvdet.merge_above: 0.9}
  no_merging:
    settings: {dvdet.merge_above: null}
  no_enlargement:
    settings: {dvdet.margin: 0}
