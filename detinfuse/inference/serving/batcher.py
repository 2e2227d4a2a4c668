"""The worker thread that runs the detectors and the model. A new request joins the running batch at its next step."""

import itertools
import logging
import queue
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from detinfuse.backends.endpoint import RequestError
from detinfuse.inference.assistant import Assistant
from detinfuse.inference.prediction import Prediction
from detinfuse.inference.scheduler import Scheduler, Task, gather_tasks, run_task
from detinfuse.inference.serving.forwarding import UPSTREAM_FAILURE_MESSAGE
from detinfuse.inference.serving.jobs import Job
from detinfuse.inference.serving.protocol import ApiError
from detinfuse.inference.structured.question import MAX_FIELD_ANSWER_TOKENS, StructuredQuestion
from detinfuse.models.generation import DecodingOptions
from detinfuse.models.json_grammar import SchemaError
from detinfuse.models.prompts.prompt import Prompt
from detinfuse.utils import InputError

logger = logging.getLogger(__name__)


class Batcher:
    """Processes jobs on one thread.

    Without a local model, a job receives only its prompt, which the request's handler forwards to the endpoint.
    """

    def __init__(self, assistant: Assistant) -> None:
        self.assistant = assistant
        self.is_healthy = True
        self._pending_requests = queue.SimpleQueue[list[Job]]()
        self._active_jobs: list[tuple[Job, Task[None]]] = []
        self._scheduler: Scheduler | None = None
        threading.Thread(target=self._run_worker, daemon=True).start()

    def submit_jobs(self, jobs: list[Job]) -> None:
        """Queue the jobs of one request for the worker thread, and return immediately. They start in the same step."""
        self._pending_requests.put(jobs)

    @property
    def _is_busy(self) -> bool:
        return bool(self._active_jobs or (self._scheduler and self._scheduler.is_busy))

    def _run_worker(self) -> None:
        """Process jobs forever. After an error that `_run_step` does not handle, fail every job with 503."""
        try:
            while True:
                self._admit_jobs()
                self._run_step()
        except BaseException:
            self.is_healthy = False
            with suppress(OSError):
                traceback.print_exc()
            message = "The server's worker thread has stopped. See the server's log for the cause, and restart it"
            active_jobs = [job for job, _ in self._active_jobs]
            for jobs in itertools.chain([active_jobs], iter(self._pending_requests.get, None)):
                for job in jobs:
                    job.send_final_event(ApiError(503, message))

    def _admit_jobs(self) -> None:
        """Start the queued jobs, up to `testing.batch_tokens`. If there is no other work, wait for one."""
        jobs = [] if self._is_busy else list(self._pending_requests.get())
        # A job for which one of these fails gets its error from its own task.
        with suppress(Exception):
            max_tokens = self.assistant.config.testing.batch_tokens
            while not self._pending_requests.empty():
                if self.assistant.estimate_token_count([job.example for job in jobs]) >= max_tokens:
                    break
                jobs += self._pending_requests.get()
        self._active_jobs += [(job, self._answer_job(job)) for job in jobs]
        # Batched detection is faster on a GPU. On a CPU it is not, and it would include disconnected clients.
        if len(jobs) > 1 and self.assistant.device != "cpu":
            with suppress(BaseException):
                self.assistant.build_prompts([job.example for job in jobs if not job.is_finished])

    def _run_step(self) -> None:
        """Run one decoding step. If it fails, retry each job separately, so that one request cannot fail another."""
        self._resume_tasks()
        try:
            if self._scheduler:
                self._scheduler.run_step()
        except BaseException:
            jobs = [job for job, _ in self._active_jobs]
            for _, task in self._active_jobs:
                task.close()
            if len(jobs) == 1:
                with _report_failures(jobs[0]):
                    raise
            for job in jobs:
                self._answer_separately(job)
        # This sends the finished answers before the next jobs' detectors run.
        self._resume_tasks()

    def _resume_tasks(self) -> None:
        """Run each task until it waits for the model, and remove those that are finished or failed."""
        unfinished_jobs = []
        for job, task in self._active_jobs:
            if job.is_finished:
                task.close()
                continue
            with _report_failures(job), suppress(StopIteration):
                self._scheduler = next(task)
                unfinished_jobs.append((job, task))
        self._active_jobs = unfinished_jobs

    def _answer_separately(self, job: Job) -> None:
        if not job.is_finished:
            job.restart_answer()
            with _report_failures(job):
                run_task(self._answer_job(job))

    def _answer_job(self, job: Job) -> Task[None]:
        self._check_image_size(job)
        [prompt] = self.assistant.build_prompts([job.example])
        question = None if job.schema is None else self.assistant.build_structured_question(prompt, job.schema)
        if question:
            for field in question.fields:
                self._fit_prompt(field.prompt)
        fitted_prompt, job.prompt_tokens = self._fit_prompt(question.prompt if question else prompt)
        if not job.is_prompt_sent:
            job.is_prompt_sent = True
            job.send(fitted_prompt)
        if packer := self.assistant.packer:
            if question:
                prediction = yield from self._answer_in_json(job, question)
            else:
                create_task = self.assistant.predictor.create_task
                prediction = yield from create_task(prompt, job.options, job.report_disagreement, job.stream_generation)
            job.send_prediction(prediction, packer.family)

    def _answer_in_json(self, job: Job, question: StructuredQuestion) -> Task[Prediction]:
        create_task = self.assistant.predictor.create_task
        field_options = DecodingOptions(MAX_FIELD_ANSWER_TOKENS)
        field_tasks = [create_task(field.prompt, field_options) for field in question.fields]
        question.set_field_answers((yield from gather_tasks(field_tasks)))
        if prediction := question.get_fixed_prediction():
            return prediction
        options = job.options._replace(schema=question.schema_text)
        prediction = yield from create_task(question.prompt, options, on_token=job.stream_generation)
        return question.merge_prediction(prediction)

    def _check_image_size(self, job: Job) -> None:
        """Raise a 400 `ApiError` if the model rejects the size of one of the job's images, or their number."""
        for image_info in job.example.images:
            if isinstance(error := self.assistant.check_image_size(image_info), InputError):
                raise ApiError(400, str(error).removeprefix(f"{image_info.path}: "), "invalid_image")
        if job.example.extra_images and (reason := self.assistant.find_single_image_reason()):
            raise ApiError(400, f"A conversation can have only one image, because {reason}", "too_many_images")

    def _fit_prompt(self, prompt: Prompt) -> tuple[Prompt, int]:
        """Return the truncated form of `prompt` and its length. Raise a 400 `ApiError` if its turns do not fit."""
        packer = self.assistant.packer
        if not packer:
            return prompt, 0
        with suppress(InputError):
            encoded = packer.encode_prompt(prompt)
            if not encoded.prompt.token_counts.get("cut"):
                return encoded.prompt, len(encoded.input_ids)
        message = f"The conversation is over the limit of {packer.encoder.max_length} tokens"
        raise ApiError(400, message, "context_length_exceeded")


@contextmanager
def _report_failures(job: Job) -> Iterator[None]:
    """Finish `job` with an error if the block raises."""
    try:
        yield
    except ApiError as error:
        job.send_final_event(error)
    except SchemaError as error:
        job.send_final_event(ApiError(400, str(error), "invalid_schema", "response_format"))
    except RequestError as error:
        logger.warning(str(error))
        job.send_final_event(ApiError(502, UPSTREAM_FAILURE_MESSAGE))
    # Not only `Exception`: a detector can call `sys.exit`, and a panic in `tokenizers` is a `BaseException`.
    except BaseException as error:
        logger.warning(str(error) if isinstance(error, InputError) else traceback.format_exc())
        job.send_final_event(ApiError(500, "Inference failed. See the server's log for the cause"))
