"""Studies: training and testing several configurations (arms), and comparing their scores."""
