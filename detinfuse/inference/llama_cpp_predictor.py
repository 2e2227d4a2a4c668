"""The predictor for a GGUF export: detinfuse builds the prompts and selects the answers, and llama-server decodes."""

from functools import cached_property
from typing import Any

from detinfuse.backends.llama_server import format_server_command
from detinfuse.config.schema import Config
from detinfuse.inference.arbitration.ensemble import EnsemblePredictor, load_arbiter
from detinfuse.inference.llama_cpp_scheduler import LlamaCppScheduler
from detinfuse.models.builder import ModelBuilder
from detinfuse.models.prompts.prompt_builder import DetectionPromptBuilder
from detinfuse.utils import InputError


class LlamaCppPredictor(EnsemblePredictor):
    """Answers as a merged export does, but loads no weights of the model."""

    def __init__(self, config: Config, prompt_builder: DetectionPromptBuilder) -> None:
        if not config.model.endpoint.url:
            raise InputError(
                f"{config.model.name} is a GGUF export. Start `{format_server_command(config.model.name)}`, "
                "and pass its address as --model.endpoint.url"
            )
        builder = ModelBuilder(config, "cpu")
        super().__init__(builder, prompt_builder, load_arbiter(builder))

    def get_cache_key(self) -> dict[str, Any]:
        endpoint = self.builder.config.model.endpoint
        return super().get_cache_key() | {"precision": "gguf", "url": endpoint.url, "parameters": endpoint.parameters}

    @cached_property
    def _scheduler(self) -> LlamaCppScheduler:
        return LlamaCppScheduler(self.packer, self.builder.config.model.endpoint)

    def load_weights(self) -> None:
        """Check that the server has loaded them."""
        self._scheduler.server.fetch_media_marker()
