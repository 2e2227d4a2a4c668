# Trains a detector for your classes from your box labels, on a laptop's CPU, by fine-tuning OWL-ViT's heads.
#   detinfuse fit --config own_detector.yaml --train labels --out runs/detector
#   detinfuse test --run runs/detector --benchmark boxes=labels
feature_store_gb: 10
detection:
  objects:
    # `fit` selects the views and the threshold on held-out images.
    class_path: detinfuse.detection.Dvdet
dvdet:
  top_n: 0
  lr: null
  heads: {}
training:
  # An epoch has six views of each image.
  epochs: 8
  batch_size: 8
  warmup: 0.05
  checkpoint_steps: 200
  keep_best: true
trainer:
  # A small data set is trained for more epochs, to reach this number of steps.
  min_steps: 400
  log_every_n_steps: 10
