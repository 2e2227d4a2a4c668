"""The LightningModule that tests a `Predictor`: a local model, a model behind an endpoint, or the detector alone."""

from typing import Any

from detinfuse.config.schema import Config
from detinfuse.datamodules.vlm import VlmDataModule
from detinfuse.inference.arbitration.ensemble import EnsemblePredictor
from detinfuse.inference.config_loader import require_trained
from detinfuse.inference.predictor import Predictor
from detinfuse.inference.predictor_factory import create_predictor
from detinfuse.lightning_modules.base import BaseModule
from detinfuse.models import decoding
from detinfuse.models.packing import GenerationBatch
from detinfuse.models.vlm import Vlm


class PredictorModule(BaseModule):
    """Answers the test questions of a `VlmDataModule` with a finished run, an export or an untrained model.

    Args:
        predictor: The config's predictor, if the caller has created it already with the DataModule's prompt builder.

    Attributes:
        vlm: Set only for a local model without an arbiter, which generates directly from the packed batches. With an
            arbiter, the predictor loads the weights at the first question that needs them.
    """

    datamodule_class = VlmDataModule
    predictor: Predictor
    vlm: Vlm

    def __init__(self, config: Config, *, predictor: Predictor | None = None) -> None:
        require_trained(config)
        super().__init__(config)
        if predictor:
            self.predictor = predictor

    def configure_model(self) -> None:
        """Create the predictor, and load the weights of a local model without an arbiter."""
        if not hasattr(self, "predictor"):
            prompt_builder = self.trainer.datamodule.test_prompt_builder  # type: ignore[attr-defined]
            self.predictor = create_predictor(self.config, self.target_device, prompt_builder)
        if isinstance(self.predictor, EnsemblePredictor):
            self.predictor.device = self.target_device
            if self.config.loads_weights and not self.predictor.arbiter:
                self.vlm = self.predictor.vlm

    def setup_model(self, stage: str, datamodule: VlmDataModule) -> None:
        self.configure_model()
        datamodule.packs_sequences = hasattr(self, "vlm")
        if isinstance(self.predictor, EnsemblePredictor) and hasattr(self, "vlm"):
            datamodule.populate_model_caches(stage, self.vlm, self.predictor.builder)

    def test_step(self, batch: GenerationBatch, batch_idx: int) -> dict[str, Any]:
        """Return the `answers`, with None for a failed request. An arbiter adds the `details` of each answer."""
        if hasattr(self, "vlm"):
            return {"answers": decoding.generate_answers(self.vlm, batch)}
        predictions = self.predictor.predict(batch.prompts, batch.max_new_tokens)
        outputs: dict[str, Any] = {"answers": [prediction.text if prediction else None for prediction in predictions]}
        if isinstance(self.predictor, EnsemblePredictor):
            outputs["details"] = [prediction.as_record() if prediction else {} for prediction in predictions]
        return outputs

    def predict_step(self, batch: GenerationBatch, batch_idx: int) -> dict[str, Any]:
        """Return the outputs of `test_step`, with the `dataset_index` and the `question_indices` of the batch."""
        indices = {"dataset_index": batch.dataset_index, "question_indices": batch.question_indices}
        return self.test_step(batch, batch_idx) | indices
