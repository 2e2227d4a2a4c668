# DVDet against its base detector, with its parts added one at a time. docs/dvdet.md has the results.
#   detinfuse study --config dvdet_gain.yaml --train train/instances.json --benchmark ov_coco=test/instances.json
recipe: dvdet.yaml
seeds: [0, 1, 2]
arms:
  host:
    recipe: dvdet_host.yaml
    settings: {dvdet.top_n: 0}
  untrained:
    settings: {training: null}
  no_descriptors:
    settings: {dvdet.top_n: 0}
  fixed_descriptors:
    settings: {dvdet.update_steps: null}
  full: {}
