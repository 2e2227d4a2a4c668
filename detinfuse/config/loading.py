"""Builds a validated `Config` from config sources, without importing any detector."""

import re
from collections.abc import Sequence
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException
from pydantic import ValidationError

from detinfuse.config.recipes import SAMPLE_DIRECTORY
from detinfuse.config.schema import Config
from detinfuse.config.sources import ConfigSource, convert_validation_error, merge_origins, merge_values
from detinfuse.config.trainer_flags import translate_trainer_flags
from detinfuse.config.validation import validate_config
from detinfuse.utils import InputError

# `${sample:train}` in a recipe is the path of a shipped sample table.
OmegaConf.register_resolver("sample", lambda name: str(SAMPLE_DIRECTORY / f"{name}.csv"), replace=True)


def build_config(sources: Sequence[ConfigSource]) -> Config:
    """Merge `sources` in order, resolve `${...}` interpolations, and validate the result.

    The detectors' `init_args` are not validated here. `detinfuse.load_config` also does that.

    Raises:
        InputError: A setting is invalid or conflicts with another. The message names its file and line.
    """
    untranslated_values = _merge_sources(sources)
    sources = [translate_trainer_flags(source, untranslated_values) for source in sources]
    values = _merge_sources(sources)
    origins = merge_origins(sources)
    try:
        resolved_values: Any = OmegaConf.to_container(OmegaConf.create(values), resolve=True)
    except OmegaConfBaseException as error:
        # OmegaConf writes a list index as `data[0]`, and `origins` as `data.0`.
        key = re.sub(r"\[(\d+)]", r".\1", str(error.full_key))
        raise InputError(f"{origins.get(key, 'the config')}: {key}: {str(error).splitlines()[0]}") from None
    try:
        config = Config(**{str(key): value for key, value in resolved_values.items()})
    except ValidationError as error:
        raise convert_validation_error(error, origins) from None
    config = config.with_dvdet_arguments()
    validate_config(config, origins)
    return config


def _merge_sources(sources: Sequence[ConfigSource]) -> dict[str, Any]:
    values: dict[str, Any] = {"data_root": Config().data_root}
    for source in sources:
        values = merge_values(values, source.values)
    return values
