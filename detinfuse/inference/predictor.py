"""The interface for answering prompts, which a local model, an endpoint and the detector alone all implement."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

from detinfuse.inference.prediction import Prediction
from detinfuse.inference.scheduler import Task
from detinfuse.models.generation import DecodingOptions, Generation
from detinfuse.models.packing import Packer
from detinfuse.models.prompts.prompt import Prompt


class Predictor(ABC):
    """Answers prompts. `predictor_factory.create_predictor` selects the subclass for a config."""

    @property
    def packer(self) -> Packer | None:
        """The packer that tokenizes this predictor's prompts, or None if the predictor has no local model."""
        return None

    def load_weights(self) -> None:  # noqa: B027
        """Load the local model's weights, if there is one. Otherwise the first `predict` call loads them."""

    @abstractmethod
    def get_cache_key(self) -> dict[str, Any]:
        """Return the JSON-serializable values, other than the prompts, that determine the predictions."""

    @abstractmethod
    def predict(
        self,
        prompts: Sequence[Prompt],
        max_new_tokens: int,
        report_disagreement: bool = False,
        schemas: Sequence[str] | None = None,
    ) -> Sequence[Prediction | None]:
        """Answer each prompt.

        Args:
            max_new_tokens: The maximum length of an answer, in tokens.
            report_disagreement: Also run the model on the questions that an arbiter answers from the boxes alone, to
                fill in `Prediction.disagreement`. It has no effect without an arbiter.
            schemas: For each prompt, the JSON text of the schema to which its answer is constrained.

        Returns:
            One prediction per prompt, in order, with None for each request to an endpoint that failed.
        """

    def create_task(
        self,
        prompt: Prompt,
        options: DecodingOptions,
        report_disagreement: bool = False,
        on_token: Callable[[Generation], bool] | None = None,
    ) -> Task[Prediction]:
        """Return a task that answers one prompt, as `predict` does. Only a predictor with a `packer` has tasks.

        Args:
            on_token: Receives the generation after each token if one model answers alone, and returns whether to
                continue. Only such an answer is sampled.
        """
        raise NotImplementedError
