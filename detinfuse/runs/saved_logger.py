"""The logger of a stored run, which its tests and validations use unless the command sets `trainer.logger`."""

import logging
import re
from typing import Any

from detinfuse.config.schema import Config
from detinfuse.config.sources import read_yaml
from detinfuse.runs.directory import RunDirectory
from detinfuse.runs.trust import is_logger_trusted
from detinfuse.utils.nested import get_nested_value, replace_nested

logger = logging.getLogger(__name__)

_FILE_LOGGER_CLASS_PATH = re.compile(
    r"(lightning\.pytorch\.loggers\.(csv_logs\.|tensorboard\.)?)?(CSV|TensorBoard)Logger"
)


def to_logger_sections(setting: Any) -> list[dict[str, Any]]:
    """Convert a value of `trainer.logger`: a class name, a mapping with `class_path`, or a list of those."""
    items = setting if isinstance(setting, list) else [setting]
    return [item if isinstance(item, dict) else {"class_path": item} for item in items]


def is_file_logger(section: dict[str, Any]) -> bool:
    """Return whether `section` names Lightning's CSV or TensorBoard logger."""
    return bool(_FILE_LOGGER_CLASS_PATH.fullmatch(str(section.get("class_path"))))


def with_saved_logger(config: Config, run: RunDirectory) -> Config:
    """Return `config` with the logger of `run`, unless it sets `trainer.logger` itself.

    Another user's logger could execute code, send data to a host or write to any directory. Of those, only a CSV or
    TensorBoard logger is used, and without its arguments.
    """
    setting = get_nested_value(read_yaml(run.config_path).values, "trainer.logger")
    if "logger" in config.trainer or setting is None:
        return config
    if isinstance(setting, bool):
        return replace_nested(config, {"trainer.logger": setting})
    is_trusted = is_logger_trusted(setting)
    sections = []
    for section in to_logger_sections(setting):
        if is_file_logger(section):
            init_args = dict(section.get("init_args") or {}) if is_trusted else {}
            # `CSVLogger` deletes the metrics of an existing version.
            init_args.pop("version", None)
            sections.append({"class_path": section["class_path"], "init_args": init_args})
        elif is_trusted:
            sections.append(section)
        else:
            logger.warning(
                f"{run.config_path}: the logger {section.get('class_path')!r} is not used, because you have not named "
                "it with these arguments. Pass it as --trainer.logger. The default is TensorBoard."
            )
    return replace_nested(config, {"trainer.logger": sections}) if sections else config
