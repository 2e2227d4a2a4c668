# A demonstration on scikit-image's example images, with model-labelled questions. Its scores are not a measurement.
# The images in samples/ are composed of four of those: by NASA, and under CC0 by Lav Varshney, Rachel Michetti and
# Stefan van der Walt.
#   detinfuse quickstart
base: smolvlm_ftbi.yaml
training:
  data: ["${sample:train}"]
  epochs: 4
  batch_size: 6
