"""The locations of the files that ship with the package: recipes, studies, and sample questions."""

import importlib.util
from collections.abc import Sequence
from pathlib import Path

RECIPE_DIRECTORY = (Path(__file__).parents[1] / "configs").resolve()
SAMPLE_DIRECTORY = RECIPE_DIRECTORY / "samples"


def get_sample_image_directory() -> Path:
    """Return the directory of scikit-image's example images, which the sample questions refer to."""
    scikit_image = importlib.util.find_spec("skimage")
    assert scikit_image and scikit_image.origin
    return Path(scikit_image.origin).parent / "data"


def filter_sample_benchmarks(benchmarks: Sequence[str], training_data: Sequence[str]) -> list[str]:
    """Return `benchmarks` without the shipped sample benchmark, unless all `training_data` is shipped samples."""
    if all(map(_is_sample_path, training_data)):
        return list(benchmarks)
    return [spec for spec in benchmarks if not (str(spec).startswith("custom:samples=") and _is_sample_path(spec))]


def _is_sample_path(path: str) -> bool:
    """Compare only the last two directories, since a run may come from another installation."""
    return Path(str(path)).parent.parts[-2:] == SAMPLE_DIRECTORY.parts[-2:]
