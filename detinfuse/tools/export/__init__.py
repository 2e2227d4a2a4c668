"""The `export` command: a trained model as a self-contained directory."""
