"""`Dvdet`: the `Detector` interface to a run of dvdet.yaml or own_detector.yaml, or to an untrained host."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from pydantic import NonNegativeFloat
from pydantic.dataclasses import dataclass

from detinfuse.config.dvdet import DvdetConfig
from detinfuse.config.fields import STRICT, to_identity
from detinfuse.config.schema import Config
from detinfuse.data.detections import Detections
from detinfuse.data.images import require_images
from detinfuse.detection.detector import SCORE_FLOOR, Detector, Picture
from detinfuse.detection.dvdet.cache_keys import get_host_cache_key, get_initial_descriptors_cache_key
from detinfuse.detection.dvdet.proposals import MAX_PROPOSALS, list_background_classes
from detinfuse.detection.open_set import ClassList
from detinfuse.detection.owl_vit import OwlVit
from detinfuse.runs.directory import RunDirectory
from detinfuse.runs.loading import load_dvdet_config
from detinfuse.utils.case_folding import get_class_key
from detinfuse.utils.digests import hash_files

# On training images, dvdet_host.yaml has its best box F1 at 0.35 on COCO, and at 0.45 on Aquarium.
TWO_STAGE_THRESHOLD = 0.4


@dataclass(config=STRICT)
class Dvdet(Detector):
    """An open-set detector that runs DVDet. Each box includes the descriptors that contributed to its class score.

    Args:
        run: The directory of a trained run. null means the untrained host with the initial descriptors.
        classes: The classes to detect. null means the run's base and novel classes, or OV-COCO's without a run.
        settings: A copy of the config's `dvdet` section, which is set automatically. null means the run's section.
        feature_store_gb: The maximum size of the host's feature cache, in GB.
    """

    run: str | None = None
    classes: ClassList | None = None
    settings: DvdetConfig | None = None
    feature_store_gb: NonNegativeFloat = 0.0

    @cached_property
    def _run_config(self) -> Config:
        if self.run:
            return load_dvdet_config(self.run, self.settings)
        return Config(dvdet=self.settings or DvdetConfig())

    @property
    def _dvdet_config(self) -> DvdetConfig:
        assert self._run_config.dvdet
        return self._run_config.dvdet

    @property
    def default_threshold(self) -> float:  # type: ignore[override]
        """The threshold that the run saved, or else the host's default."""
        detector_config = self._run_config.detection.objects
        if detector_config and detector_config.threshold is not None:
            return detector_config.threshold
        return TWO_STAGE_THRESHOLD if self._dvdet_config.host.proposals else OwlVit.default_threshold

    def phrases(self, question: str) -> tuple[str, ...]:
        return tuple(dict.fromkeys(self.classes or self._run_config.ov_coco.get_configured_split().classes))

    def get_display_name(self) -> str:
        """Return the name of the shipped recipe for this kind of detector."""
        if self._dvdet_config.heads:
            return "own_detector"
        return "dvdet" if self.run or self._dvdet_config.top_n else "dvdet_host"

    def most_boxes(self) -> int:
        host_config = self._dvdet_config.host
        if host_config.proposals:
            return MAX_PROPOSALS
        return OwlVit(model=host_config.model, revision=host_config.revision).most_boxes()

    def pinned(self) -> dict[str, Any]:
        return {"run": str(Path(self.run).expanduser().absolute())} if self.run else {}

    def identity(self) -> dict[str, Any]:
        config = self._dvdet_config
        identity = get_host_cache_key(config.host, self.phrases(""))
        identity.update(top_n=config.top_n, name_weight=config.name_weight, margin=config.margin, floor=SCORE_FLOOR)
        added_settings = to_identity(config).keys() & {"temperature", "classes_per_box"}
        identity |= {name: getattr(config, name) for name in added_settings}
        if config.heads:
            identity.update(tiles=config.heads.tiles, precision=config.heads.precision)
            if not self.run:
                # For a run, the weights file records its views and its merge rules.
                identity.update(is_mirrored=False, uses_soft_nms=True)
        identity["weights"] = hash_files([RunDirectory(self.run).dvdet_weights_path]) if self.run else None
        background_classes = list_background_classes(config.host, self.phrases(""))
        if background_classes:
            identity["background_classes"] = background_classes
        untrained_classes = self._list_untrained_classes([*self.phrases(""), *background_classes])
        identity["first"] = get_initial_descriptors_cache_key(untrained_classes, config)
        return identity

    def _list_untrained_classes(self, classes: list[str]) -> list[str]:
        """Return those of `classes` that have no descriptors in the run's weights file."""
        if not self.run:
            return classes
        trained_classes = self._run_config.ov_coco.get_configured_split().classes
        trained_classes += list_background_classes(self._dvdet_config.host, trained_classes)
        trained_keys = set(map(get_class_key, trained_classes))
        return [name for name in classes if get_class_key(name) not in trained_keys]

    def load(self, device: str) -> None:
        from detinfuse.detection.dvdet.serialization import build_host, build_untrained_model, load_trained_model

        config = self._dvdet_config
        classes = self.phrases("")
        host = build_host(config, classes, self.feature_store_gb, device)
        if self.run:
            self._model = load_trained_model(RunDirectory(self.run).dvdet_weights_path, config, classes, host)
        else:
            self._model = build_untrained_model(config, classes, host)

    def detect(self, inputs: Sequence[Picture]) -> list[Detections]:
        image_infos = require_images([detector_input.path for detector_input in inputs], report_frames=False)
        return [
            self._model.detect(image_info, detector_input.image)
            for image_info, detector_input in zip(image_infos, inputs, strict=True)
        ]
