"""Lightning's MLflow logger, with metric names that MLflow's file store can hold."""

import re
from collections.abc import Mapping
from urllib.parse import urlsplit

from lightning.pytorch.loggers import MLFlowLogger
from lightning.pytorch.utilities import rank_zero_only

MLFLOW_CLASS_PATH = re.compile(r"(lightning\.pytorch\.loggers\.(mlflow\.)?)?MLFlowLogger")


class FileSafeMlflowLogger(MLFlowLogger):
    """In a file store, log `test/NAME/CATEGORY` as `test/NAME.CATEGORY`, and likewise under `val/`.

    That store uses a metric's name as a path, and `test/NAME` cannot be both a file and a directory.
    """

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        if urlsplit(self.experiment.tracking_uri).scheme in ("", "file"):
            metrics = {_flatten_name(name): value for name, value in metrics.items()}
        super().log_metrics(metrics, step)


def _flatten_name(metric_name: str) -> str:
    group, slash, name = metric_name.partition("/")
    return f"{group}{slash}{name.replace('/', '.')}" if group in ("val", "test") else metric_name
