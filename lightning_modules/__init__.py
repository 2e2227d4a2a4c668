"""The LightningModules: `VlmModule` and `DvdetModule` train, and `PredictorModule` and `DetectorModule` only test."""
