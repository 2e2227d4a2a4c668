"""An OpenAI-compatible HTTP server. It needs the optional dependencies of the `serve` extra."""
