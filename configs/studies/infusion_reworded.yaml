# The control, FTBI and our recipe from infusion.yaml, tested on paraphrased questions. It reuses their checkpoints.
#   detinfuse prepare --reword test.csv --out .
#   detinfuse study --config infusion_reworded.yaml --train train.csv --benchmark custom=reworded.csv
settings:
  base: detectors/paddle_ocr.yaml
seeds: [0, 1, 2]
arms:
  control:
    recipe: smolvlm_control.yaml
  ftbi:
    recipe: smolvlm_ftbi.yaml
  ours:
    recipe: smolvlm_best.yaml
