"""`fit` and `test`: run directories, resuming and the Trainer's setup, for the command line and for Python."""
