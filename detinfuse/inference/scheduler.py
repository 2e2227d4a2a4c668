"""Running the generations of many independent predictions on one model, in shared batches.

A prediction is a `Task`: a generator that yields the scheduler whenever it waits for a generation. `run_task` runs
tasks to their end in large batches. The server calls `run_step` itself, and starts new tasks between steps.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable
from contextlib import ExitStack, closing
from typing import TypeVar

from detinfuse.models.decoding import Decoder, create_decoder
from detinfuse.models.generation import DecodingOptions, Generation
from detinfuse.models.packing import Packer
from detinfuse.models.prefix_cache import PrefixCache
from detinfuse.models.probabilities import GenerationOutput
from detinfuse.models.prompts.prompt import Prompt
from detinfuse.models.vlm import Vlm
from detinfuse.utils.distributed import DistributedContext

T = TypeVar("T")
Task = Generator["Scheduler", None, T]


class Scheduler(ABC):
    """Runs the generations that tasks request."""

    @abstractmethod
    def generate_output(
        self,
        prompt: Prompt,
        options: DecodingOptions,
        uses_adapter: bool = True,
        on_token: Callable[[Generation], bool] | None = None,
    ) -> Task[GenerationOutput]:
        """Return a task that generates the answer to `prompt`. Closing the task cancels the generation."""

    @property
    @abstractmethod
    def is_busy(self) -> bool:
        """Whether any generation is unfinished."""

    @abstractmethod
    def run_step(self) -> None:
        """Advance the generations by about one token."""

    @abstractmethod
    def drain_next_queue(self) -> None:
        """Run steps until a waiting task can continue."""

    def _wait_for_generation(self, generation: Generation) -> Task[None]:
        """Yield until `generation` is finished. Closing the task cancels it."""
        try:
            while not generation.is_finished:
                yield self
        finally:
            generation.is_finished = True


class ModelQueue:
    """The generations of the model with its adapter, or of the model without it. The two cannot share a step."""

    def __init__(self, vlm: Vlm, packer: Packer, keeps_prefixes: bool) -> None:
        self._vlm = vlm
        self._packer = packer
        self._prefix_cache = PrefixCache() if keeps_prefixes else None
        self.clear_generations()

    def clear_generations(self) -> None:
        self.unpacked: list[tuple[Prompt, Generation]] = []
        self._decoder: Decoder = create_decoder(self._vlm, self._packer.batch_tokens, self._prefix_cache)

    @property
    def is_busy(self) -> bool:
        return bool(self.unpacked) or self._decoder.is_busy

    def run_step(self) -> None:
        """Encode the images of the new prompts, pack those into trees, and run one decoding step."""
        requests = [(prompt, generation) for prompt, generation in self.unpacked if not generation.is_finished]
        self.unpacked = []
        if requests:
            prompts, generations = zip(*requests, strict=True)
            images = [image for prompt in prompts for image in prompt.example.images]
            distributed = DistributedContext(str(self._vlm.device))
            self._vlm.cache_image_features(images, self._packer.feature_cache, distributed)
            # Each generation has its own token limit.
            batch = self._packer.build_generation_batch(prompts, max_new_tokens=0)
            self._decoder.add_generations(batch.sequences, batch.answer_indices, generations)
        if self._decoder.is_busy:
            self._decoder.run_step()


class GenerationScheduler(Scheduler):
    """Decodes with a local model.

    Args:
        keeps_prefixes: Whether a further question on a recent image should compute only its own tokens.
    """

    def __init__(self, vlm: Vlm, packer: Packer, keeps_prefixes: bool) -> None:
        self._vlm = vlm
        self._tuned_queue = ModelQueue(vlm, packer, keeps_prefixes)
        self._base_queue = ModelQueue(vlm, packer, keeps_prefixes)
        # Switching the adapter visits every module, so it stays disabled between consecutive steps of the base model.
        self._disabled_adapter = ExitStack()
        self._is_adapter_disabled = False

    def generate_output(
        self,
        prompt: Prompt,
        options: DecodingOptions,
        uses_adapter: bool = True,
        on_token: Callable[[Generation], bool] | None = None,
    ) -> Task[GenerationOutput]:
        generation = Generation(self._vlm.family, options, bool(prompt.last_evidence), on_token)
        queue = self._tuned_queue if uses_adapter else self._base_queue
        queue.unpacked.append((prompt, generation))
        yield from self._wait_for_generation(generation)
        if generation.error:
            raise generation.error
        return generation.get_output()

    @property
    def is_busy(self) -> bool:
        return self._tuned_queue.is_busy or self._base_queue.is_busy

    def run_step(self) -> None:
        """Advance every generation by one token. An exception discards them all, so their tasks must be closed."""
        for queue in (self._tuned_queue, self._base_queue):
            if queue.is_busy:
                self._run_queue_step(queue)

    def drain_next_queue(self) -> None:
        """Finish the tuned model's generations, or else the base model's, which a task can add after the former."""
        queue = self._tuned_queue if self._tuned_queue.is_busy else self._base_queue
        while queue.is_busy:
            self._run_queue_step(queue)

    def _run_queue_step(self, queue: ModelQueue) -> None:
        try:
            self._set_adapter_disabled(queue is self._base_queue)
            queue.run_step()
        except BaseException:
            self._tuned_queue.clear_generations()
            self._base_queue.clear_generations()
            raise
        finally:
            if not self._base_queue.is_busy:
                self._set_adapter_disabled(False)

    def _set_adapter_disabled(self, is_disabled: bool) -> None:
        if not is_disabled:
            self._disabled_adapter.close()
        elif not self._is_adapter_disabled:
            self._disabled_adapter.enter_context(self._vlm.disable_adapter())
        self._is_adapter_disabled = is_disabled


def gather_tasks(tasks: Iterable[Task[T]]) -> Task[list[T]]:
    """Return a task that runs `tasks` concurrently, and returns their results in order."""
    pending_tasks = dict(enumerate(tasks))
    results = {}
    try:
        while pending_tasks:
            for index, task in list(pending_tasks.items()):
                try:
                    scheduler = next(task)
                except StopIteration as stop:
                    results[index] = stop.value
                    del pending_tasks[index]
            if pending_tasks:
                yield scheduler
    finally:
        for task in pending_tasks.values():
            task.close()
    return [results[index] for index in sorted(results)]


def run_task(task: Task[T]) -> T:
    """Run `task` to its end, and return its result."""
    with closing(task):
        while True:
            try:
                scheduler = next(task)
            except StopIteration as stop:
                return stop.value
            scheduler.drain_next_queue()
