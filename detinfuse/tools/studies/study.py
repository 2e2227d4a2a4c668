"""The schema of a study file, and its expansion into one trial per arm and seed."""

import dataclasses
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Field, NonNegativeInt, ValidationError
from pydantic.dataclasses import dataclass

from detinfuse.benchmarks.published_scores import PUBLISHED_SCORES
from detinfuse.config.fields import STRICT
from detinfuse.config.schema import Config
from detinfuse.config.sources import (
    ConfigSource,
    combine_sources,
    convert_validation_error,
    escape_interpolation,
    expand_bases,
    find_config_file,
    make_override,
    read_config_sources,
    read_yaml,
)
from detinfuse.inference.config_loader import load_config_from_sources, resolve_config
from detinfuse.runs.directory import RunDirectory
from detinfuse.utils import InputError
from detinfuse.utils.nested import flatten_dict, get_nested_value

STAGE_KEYS = ("pretraining", "training")
DETECTOR_KEYS = ("detection.objects", "detection.texts")

Seeds = Annotated[list[NonNegativeInt], Field(min_length=1)]
# An arm's name is also a directory name.
ArmName = Annotated[str, Field(pattern=r"^\w[\w .+-]{0,59}$")]


@dataclass(config=STRICT)
class ArmConfig:
    """One configuration of a study, and one row of its table.

    Args:
        recipe: Replaces the study's recipe.
        settings: Overrides for training and testing, applied after the study's.
        at_test: Further overrides for testing only.
        run: A trained run to test, instead of a recipe.
        seeds: Replaces the study's seeds.
        published: The row of the paper that this arm reproduces.
    """

    recipe: str | None = None
    settings: dict[str, Any] = dataclasses.field(default_factory=dict)
    at_test: dict[str, Any] = dataclasses.field(default_factory=dict)
    run: str | None = None
    seeds: Seeds | None = None
    published: str | None = None


@dataclass(config=STRICT)
class StudyConfig:
    """The content of a study file.

    Args:
        arms: The arms by name. null is the study's recipe and settings without changes.
        recipe: The default recipe of the arms.
        settings: Overrides for every arm.
        seeds: The default seeds of the arms that train.
        baseline: The arm that the others are compared with. null is the first.
        aggregate: paper adds the score on the bounds of the paper's Table 4, beside the aggregate over the arms.
        published: Further rows of the paper to show.
    """

    arms: Annotated[dict[ArmName, ArmConfig | None], Field(min_length=1)]
    recipe: str | None = None
    settings: dict[str, Any] = dataclasses.field(default_factory=dict)
    seeds: Seeds = dataclasses.field(default_factory=lambda: [0])
    baseline: str | None = None
    aggregate: Literal["arms", "paper"] = "arms"
    published: list[str] = dataclasses.field(default_factory=list)


class Trial(NamedTuple):
    """One arm with one seed.

    Args:
        fit_config: None if the arm trains nothing.
        test_config: If the arm trains, this has a placeholder for the run, which `resolve_test_config` replaces.
    """

    arm: str
    seed: int
    fit_config: Config | None
    test_config: Config

    def resolve_test_config(self, run: RunDirectory | None) -> Config:
        """Return the config that tests `run`, the result of `fit_config`. `run` is None if the arm trains nothing."""
        if not run:
            return self.test_config
        source = ConfigSource(escape_interpolation(dataclasses.asdict(self.test_config)), {})
        return resolve_config([combine_sources([source, make_override(self.test_config.run_key, str(run.path))])])

    def get_directory(self, study_directory: Path) -> Path:
        """Return the directory of this trial's test."""
        return study_directory / "arms" / self.arm / f"seed{self.seed}"


class TrialRuns(NamedTuple):
    """The directories of a finished trial. `fit_run` is None if the arm trains nothing."""

    trial: Trial
    test_run: RunDirectory
    fit_run: RunDirectory | None


class Study:
    """A study file with the configs of all trials resolved, so that an invalid arm fails before any arm runs.

    Args:
        name: The path of a study file, or the name of a shipped one.
        overrides: Settings from the command line, for every arm.
    """

    def __init__(self, name: str, overrides: Sequence[ConfigSource] = ()) -> None:
        self.path = find_config_file(name)
        values, self._origins = read_yaml(self.path)
        if "arms" not in values:
            raise InputError(f"{self.path}: not a study file, because it has no `arms` key")
        try:
            self.config = StudyConfig(**{str(key): value for key, value in values.items()})
        except ValidationError as error:
            raise convert_validation_error(error, self._origins) from None
        self.arms = {arm_name: arm or ArmConfig() for arm_name, arm in self.config.arms.items()}
        self.baseline = self.config.baseline or next(iter(self.arms))
        if self.baseline not in self.arms:
            raise InputError(
                f"{self._origins['baseline']}: the baseline {self.baseline} is not one of the arms: "
                f"{', '.join(self.arms)}"
            )
        self.published_rows = self._list_published_rows()
        self.trials = [trial for arm_name in self.arms for trial in self._iter_trials(arm_name, overrides)]

    def _list_published_rows(self) -> list[str]:
        arm_rows = [arm.published for arm in self.arms.values() if arm.published]
        rows = list(dict.fromkeys([*self.config.published, *arm_rows]))
        for row in rows:
            if row not in PUBLISHED_SCORES:
                raise InputError(
                    f"{self.path}: the paper has no row {row}. Its rows are: {', '.join(PUBLISHED_SCORES)}"
                )
        return rows

    def _build_sources(self, key: str, values: dict[str, Any]) -> list[ConfigSource]:
        """Return the config sources for `values`, the section at `key` of the study file, with its bases expanded."""
        prefix = f"{key}."
        origins = {
            name.removeprefix(prefix): origin for name, origin in self._origins.items() if name.startswith(prefix)
        }
        return expand_bases(ConfigSource(values, origins), self.path)

    def _iter_trials(self, arm_name: str, overrides: Sequence[ConfigSource]) -> Iterator[Trial]:
        arm = self.arms[arm_name]
        recipe = arm.recipe or self.config.recipe
        if arm.run:
            recipe_sources = []
        elif recipe:
            recipe_sources = read_config_sources(recipe, self.path.parent)
        else:
            raise InputError(f"{self._origins[f'arms.{arm_name}']}: the arm {arm_name} has neither a recipe nor a run")
        arm_sources = self._build_sources(f"arms.{arm_name}.settings", arm.settings)
        study_sources = self._build_sources("settings", self.config.settings)
        test_sources = self._build_sources(f"arms.{arm_name}.at_test", arm.at_test)

        # The arm's settings are the variables under study, so they take precedence over the command line.
        sources = [*recipe_sources, *study_sources, *overrides, *arm_sources]
        # Study-wide training settings must not add a training stage to an arm that has none.
        for stage in STAGE_KEYS:
            if not any(stage in source.values for source in recipe_sources + arm_sources):
                sources.append(make_override(stage, None))
        # An arm that names its recipe or run and uses no detector is a baseline, so it gets no study-wide detector.
        if arm.recipe or arm.run:
            uses_detector = _uses_detector(recipe_sources + arm_sources + test_sources) or _has_saved_detector(arm.run)
            if not uses_detector:
                sources += [make_override(key, None) for key in DETECTOR_KEYS]
        test_sources += [make_override(stage, None) for stage in STAGE_KEYS]

        for seed in dict.fromkeys(arm.seeds or self.config.seeds):
            seeded_sources = [*sources, make_override("seed", seed)]
            fit_config = load_config_from_sources(seeded_sources, arm.run)
            if not fit_config.training:
                # Greedy decoding does not depend on the seed, so one trial is enough.
                yield Trial(arm_name, seed, None, load_config_from_sources(seeded_sources + test_sources, arm.run))
                return
            # The placeholder lets the test config be validated before the run exists.
            placeholder = make_override(fit_config.run_key, "the run")
            test_config = load_config_from_sources([*seeded_sources, placeholder, *test_sources], arm.run)
            yield Trial(arm_name, seed, fit_config, test_config)


def _uses_detector(sources: Sequence[ConfigSource]) -> bool:
    """Return whether `sources` enable any `detection` setting, or select the detector as the source of answers."""
    settings = flatten_dict(combine_sources(sources).values)
    return any((key.startswith("detection.") and value) or value == "detector" for key, value in settings.items())


def _has_saved_detector(run_path: str | None) -> bool:
    """Return whether `run_path` is a run whose saved config has a detector."""
    if not run_path:
        return False
    config_path = RunDirectory(run_path).config_path
    if not config_path.is_file():
        return False
    values = read_yaml(config_path).values
    return any(get_nested_value(values, key) for key in DETECTOR_KEYS)
