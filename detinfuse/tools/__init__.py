"""The logic of the commands other than `fit`, `test`, `ask` and `serve`."""
