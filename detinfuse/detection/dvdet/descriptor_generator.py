"""Generating class descriptors with a language model. Its replies are cached, so that a run is reproducible."""

import logging
import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from detinfuse.backends.endpoint import Endpoint, RequestError
from detinfuse.backends.hub import find_model
from detinfuse.config.dvdet import DescriptorGeneratorConfig
from detinfuse.data.inflection import add_article
from detinfuse.utils import track_progress
from detinfuse.utils.cache import DiskCache, compute_fingerprint
from detinfuse.utils.case_folding import get_class_key
from detinfuse.utils.timing import measure_stage

logger = logging.getLogger(__name__)

GENERATION_BATCH_SIZE = 32
MAX_DESCRIPTOR_WORDS = 8
MAX_DESCRIPTOR_CHARACTERS = 79
MAX_DESCRIPTORS_PER_REPLY = 10
FORMAT_INSTRUCTION = "Answer with a list of short phrases, one on each line."
FIRST_ITEM_PREFIX = "- a"

_LIST_ITEM_PATTERN = re.compile(r"\s*(?:[-*•]|\d+[.)])\s+(.+)")
_PHRASE_PATTERN = re.compile(r"[^\W\d_][\w', -]*")
# Other commas are part of the phrase, as in "a large, heavy suitcase".
_EXPLANATION_PATTERN = re.compile(r"[:(]| - |, (?:which|that|with|such|like|usually|often|typically|including)\b")
# A verb makes a sentence, and a text encoder ignores a negation.
_CLAUSE_PATTERN = re.compile(r"\b(is|are|was|were|has|have|can|cannot|do|does|no|not)\b")


class DescriptorRequest(NamedTuple):
    """One prompt for the language model. The hash of both fields is the key of the cached reply.

    Args:
        text: The user message.
        reply_prefix: The prefilled start of a local model's reply. Without it, a small model writes prose, not a list.
    """

    text: str
    reply_prefix: str


def normalize_descriptor(descriptor: str) -> str:
    """Return a key for finding duplicates, which ignores letter case and a leading "like" or article."""
    return re.sub(r"^(like )?(an? |the )?", "", get_class_key(descriptor))


def build_initial_request(class_name: str) -> DescriptorRequest:
    """Request the visual features of a class that has no descriptors."""
    text = f"Which visual features show that there is {add_article(class_name)} in a photo? {FORMAT_INSTRUCTION}"
    return DescriptorRequest(text, f"A typical {class_name} has these visible parts:")


def build_extension_request(class_name: str, descriptors: Sequence[str]) -> DescriptorRequest:
    """Request visual features of a class in addition to its existing `descriptors`."""
    features = ", ".join(text.removeprefix("like ") for text in descriptors)
    context = f"Several visual features show that there is {add_article(class_name)} in a photo, including {features}."
    return build_initial_request(class_name)._replace(text=f"{context} Which others do? {FORMAT_INSTRUCTION}")


def build_contrast_request(class_name: str, confused_classes: Sequence[str]) -> DescriptorRequest:
    """Request the visual features that distinguish a class from `confused_classes`."""
    alternatives = " or ".join(map(add_article, confused_classes))
    text = f"Which visual features tell {add_article(class_name)} from {alternatives} in a photo? {FORMAT_INSTRUCTION}"
    return DescriptorRequest(text, f"Only {add_article(class_name)} has:")


def build_subtype_request(class_name: str) -> DescriptorRequest:
    """Request the subtypes of a class. `format_subtype` converts each phrase of the reply to a descriptor."""
    text = f"Which kinds of {class_name} are often seen in photos? {FORMAT_INSTRUCTION}"
    return DescriptorRequest(text, f"Photos often show these kinds of {class_name}:")


def format_subtype(phrase: str) -> str:
    return f"like {add_article(normalize_descriptor(phrase))}"


def parse_descriptors(reply: str) -> list[str]:
    """Extract the distinct short phrases from the first list in `reply`. Prose, such as a refusal, yields none."""
    lines = [line for line in reply.splitlines() if line.strip()]
    items: list[str] = []
    for line in lines:
        if match := _LIST_ITEM_PATTERN.fullmatch(line):
            items.append(match[1])
        elif items and line.rstrip("* ").endswith(":"):
            # A heading starts another list, which describes a confused class.
            break
    if not items and len(lines) > 2:
        # A list without bullets: every line that does not end like a sentence or a heading.
        items = [line for line in lines if line.rstrip()[-1] not in ".!?:"]
    phrases = []
    for item in items:
        # Remove Markdown emphasis, and any explanation after the phrase.
        phrase = _EXPLANATION_PATTERN.split(item.replace("*", ""))[0]
        phrase = get_class_key(phrase).strip(' .,"').removeprefix("and ")
        is_short = len(phrase.split()) <= MAX_DESCRIPTOR_WORDS and len(phrase) <= MAX_DESCRIPTOR_CHARACTERS
        if is_short and _PHRASE_PATTERN.fullmatch(phrase) and not _CLAUSE_PATTERN.search(phrase):
            phrases.append(phrase)
    return list(dict.fromkeys(phrases))[:MAX_DESCRIPTORS_PER_REPLY]


class DescriptorGenerator:
    """Generates descriptors with a local transformers model or an API endpoint, which is used only on a cache miss.

    Attributes:
        device: The device of a local model.
        failure_count: The number of API requests that have failed.
    """

    def __init__(self, config: DescriptorGeneratorConfig, device: str = "cpu") -> None:
        self.config = config
        self.device = device
        self.failure_count = 0

    @cached_property
    def cache_key(self) -> dict[str, Any]:
        config = self.config
        model_key = config.name if config.endpoint.url else find_model(config.name, config.revision).cache_key
        cache_key = {"model": model_key, "url": config.endpoint.url, "max_new_tokens": config.max_new_tokens}
        return cache_key | config.endpoint.parameters

    def generate_descriptors(self, requests: Sequence[DescriptorRequest]) -> list[list[str]]:
        """Return the descriptors for each request. A failed request yields none, and a later call retries it."""
        cache = DiskCache("replies", self.cache_key)
        replies = {request: cache.get(compute_fingerprint(request)) for request in requests}
        missing_requests = [request for request, reply in replies.items() if reply is None]
        if missing_requests:
            replies.update(self._fetch_replies(missing_requests, cache))
        return [parse_descriptors((replies[request] or b"").decode()) for request in requests]

    def _fetch_replies(self, requests: Sequence[DescriptorRequest], cache: DiskCache) -> dict[DescriptorRequest, bytes]:
        """Run `requests`, and cache and return the replies of those that succeed."""
        # Sorting by length minimizes the padding in each batch.
        requests = sorted(requests, key=lambda request: len(request.text))
        run_requests = self._query_endpoint if self.config.endpoint.url else self._generate_locally
        replies = {}
        errors = []
        with measure_stage("language model"):
            results = track_progress(run_requests(requests), "Generating descriptors", len(requests))
            for request, result in zip(requests, results, strict=True):
                if isinstance(result, RequestError):
                    errors.append(result)
                    continue
                # The newline keeps an empty reply valid: the cache treats an empty entry as corrupt.
                replies[request] = f"{result}\n".encode(errors="replace")
                cache.put(compute_fingerprint(request), replies[request])
        if errors:
            self.failure_count += len(errors)
            logger.warning(f"{len(errors):,} descriptor requests failed and were skipped. First error: {errors[0]}")
        return replies

    def _query_endpoint(self, requests: Sequence[DescriptorRequest]) -> Iterator[str | RequestError]:
        endpoint = Endpoint(self.config.endpoint, self.config.name)
        max_new_tokens = self.config.max_new_tokens
        return endpoint.map_requests(lambda request: endpoint.request_reply(request.text, max_new_tokens), requests)

    def _generate_locally(self, requests: Sequence[DescriptorRequest]) -> Iterator[str]:
        import torch
        from transformers import AutoModelForCausalLM, AutoTokenizer

        from detinfuse.backends.cpu_kernels import use_fast_linears
        from detinfuse.backends.pretrained import load_pretrained
        from detinfuse.utils.device import has_bf16

        directory = find_model(self.config.name, self.config.revision).fetch_directory()
        tokenizer = AutoTokenizer.from_pretrained(directory, padding_side="left", trust_remote_code=False)
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        dtype = torch.bfloat16 if self.device != "cpu" and has_bf16(self.device) else torch.float32
        model = load_pretrained(AutoModelForCausalLM, directory, dtype).to(self.device)
        if self.device == "cpu":
            use_fast_linears(model, pack=True)
        options = {"do_sample": False, "no_repeat_ngram_size": 3, "pad_token_id": tokenizer.pad_token_id}
        for start in range(0, len(requests), GENERATION_BATCH_SIZE):
            batch = requests[start : start + GENERATION_BATCH_SIZE]
            prompts = [_format_prompt(tokenizer, request) for request in batch]
            inputs = tokenizer(prompts, padding=True, add_special_tokens=False, return_tensors="pt").to(self.device)
            inputs.pop("token_type_ids", None)
            output_ids = model.generate(**inputs, max_new_tokens=self.config.max_new_tokens, **options)
            for generated_ids in output_ids[:, inputs["input_ids"].shape[1] :].tolist():
                reply = FIRST_ITEM_PREFIX + tokenizer.decode(generated_ids, skip_special_tokens=True)
                if generated_ids[-1] not in tokenizer.all_special_ids:
                    # The reply reached `max_new_tokens`, so its last line is incomplete.
                    reply = reply.rpartition("\n")[0]
                yield reply


def _format_prompt(tokenizer: Any, request: DescriptorRequest) -> str:
    """Apply the chat template and prefill the reply. Special tokens are removed, so no class name can end the turn."""
    text, reply_prefix = request
    for special_token in filter(str.strip, tokenizer.get_added_vocab()):
        text = text.replace(special_token, " ")
        reply_prefix = reply_prefix.replace(special_token, " ")
    if tokenizer.chat_template:
        messages = [{"role": "user", "content": text}]
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    else:
        prompt = f"{text}\n"
    return f"{prompt}{reply_prefix}\n{FIRST_ITEM_PREFIX}"
