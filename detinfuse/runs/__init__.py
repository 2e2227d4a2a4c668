"""Run directories: their manifest, their saved config, locking, and the migration of older formats."""
