"""Selecting the `Predictor` implementation for a config."""

from detinfuse.config.schema import Config
from detinfuse.inference.api_predictor import ApiPredictor
from detinfuse.inference.arbitration.ensemble import EnsemblePredictor, load_arbiter
from detinfuse.inference.detector_predictor import DetectorOnlyPredictor
from detinfuse.inference.llama_cpp_predictor import LlamaCppPredictor
from detinfuse.inference.predictor import Predictor
from detinfuse.models.builder import ModelBuilder
from detinfuse.models.prompts.prompt_builder import DetectionPromptBuilder


def create_predictor(
    config: Config, device: str, prompt_builder: DetectionPromptBuilder, keeps_prefixes: bool = False
) -> Predictor:
    """Create the predictor that `config` selects, without loading any weights.

    Args:
        device: The device of a local model.
        prompt_builder: The builder of the prompts. A local model sets its `known_classes`.
        keeps_prefixes: Whether a local model caches the KV prefixes of recent images between `predict` calls.
    """
    if config.model.format == "gguf" and config.tokenizes_prompts:
        return LlamaCppPredictor(config, prompt_builder)
    if config.loads_weights:
        builder = ModelBuilder(config, device)
        return EnsemblePredictor(builder, prompt_builder, load_arbiter(builder), keeps_prefixes)
    if config.testing.answer_with == "detector":
        return DetectorOnlyPredictor(config, prompt_builder)
    return ApiPredictor(config)
