"""Answers in JSON: validating a schema, and answering its count and existence fields from the evidence."""
