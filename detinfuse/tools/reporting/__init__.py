"""The `report` command: an HTML page on a run or a study."""
