"""The `prepare` command: dataset downloads, image lists for external detectors, and generated question tables."""
