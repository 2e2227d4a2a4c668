# DVDet in the paper's two-stage form, for a laptop's CPU. For classes outside COCO, set dvdet.descriptors to your
# file, or to null to generate them with the language model.
#   detinfuse fit --config dvdet.yaml --train instances.json
#   detinfuse test --benchmark ov_coco=test/instances.json
base: dvdet_host.yaml
detection:
  objects:
    # It suits the proposals of both DETR and OWL-ViT. null selects one for the run's classes on the validation images.
    threshold: 0.5
dvdet:
  descriptors: descriptors/coco.yaml
  top_n: 5
  lr: 4.0e-5
  # Training proposals as background lowers the AP50 of both base and novel classes.
  hard_negatives: 0
  held_back: 0.2
  update_steps: 60
  max_updates: 10
  min_gain: 1
  language_model: {name: HuggingFaceTB/SmolLM2-360M-Instruct, max_new_tokens: 32}
training:
  epochs: 4
  batch_size: 4
  checkpoint_steps: 100
