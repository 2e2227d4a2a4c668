"""The config schema, and the loading and validation of YAML configs. A loaded config is immutable."""
