# Compares a new text format with the paper's, and then with DoRA and with another optimizer, on a new benchmark.
# Run it from the root of the checkout, so that `examples` can be imported:
#   detinfuse study --config examples/study.yaml --out runs/examples
# It uses the few sample questions, so its scores are not a measurement. For your own tables, add
#   --train train.csv --benchmark custom=test.csv --benchmark counting=test.csv
recipe: quickstart.yaml
settings:
  training.epochs: 2
  testing.benchmark_classes:
    counting:
      class_path: examples.counting_benchmark.CountingBenchmark
      init_args: {tolerance: 2}
  testing.benchmarks: ["custom=${sample:test}", "counting=${sample:test}"]
baseline: paper
arms:
  base: {recipe: smolvlm_base.yaml}
  paper: {}
  grid:
    settings:
      detection.format: {class_path: examples.grid_format.GridFormat, init_args: {size: 3}}
  grid_dora:
    settings:
      detection.format: {class_path: examples.grid_format.GridFormat, init_args: {size: 3}}
      model.lora.use_dora: true
  grid_rmsprop:
    settings:
      detection.format: {class_path: examples.grid_format.GridFormat, init_args: {size: 3}}
      training.optimizer: {class_path: torch.optim.RMSprop, init_args: {alpha: 0.9}}
