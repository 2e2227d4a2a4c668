"""Extensions that `study.yaml` names by `class_path`. They are not part of the installed package."""
