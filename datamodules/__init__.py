"""The DataModules. Their collate functions attach the detection text."""
