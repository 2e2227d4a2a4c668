"""Tokenizing a conversation with its detections, within the length limits."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from detinfuse.data.instructions import SHORT_ANSWER_INSTRUCTION
from detinfuse.models.prompts.guarded_tokenizer import (
    IMAGE_SLOT,
    VECTOR_MARK,
    VECTOR_SLOT,
    GuardedTokenizer,
    escape_detection_text,
    sanitize_text,
)
from detinfuse.models.prompts.prompt import Prompt
from detinfuse.models.prompts.templates import PromptTemplate
from detinfuse.utils import InputError

# No tokenizer has a longer token, so text beyond this many characters per allowed token need not be tokenized.
MAX_CHARACTERS_PER_TOKEN = 128
# The limits on positions per class, or on texts, that are tried in order until a sentence fits.
SHORTENING_LIMITS = (256, 192, 128, 96, 64, 48, 32, 24, 16, 12, 8, 4, 2, 1, 0)
MAX_CACHED_SENTENCE_LENGTHS = 4 * len(SHORTENING_LIMITS)


class TokenizedPrompt(NamedTuple):
    """One tokenized conversation.

    Attributes:
        input_ids: Shape (tokens,), with `IMAGE_SLOT` and `VECTOR_SLOT` where embeddings are inserted.
        loss_mask: Shape (tokens,): whether each token belongs to an answer, including its prefix and suffix.
        prompt: The prompt with the sentences and evidence that fit, and with its `token_counts`.
    """

    input_ids: np.ndarray
    loss_mask: np.ndarray
    prompt: Prompt


class PromptEncoder:
    """Renders prompts with `template` and tokenizes them.

    Args:
        max_length: The maximum number of tokens in a conversation.
        max_sentence_length: The maximum number of tokens in each detection sentence.
        short_instruction: Replaces LLaVA's instruction to answer with a word or phrase.
    """

    def __init__(
        self,
        tokenizer: GuardedTokenizer,
        template: PromptTemplate,
        max_length: int,
        max_sentence_length: int,
        short_instruction: str | None = None,
    ) -> None:
        self.tokenizer = tokenizer
        self.template = PromptTemplate._make(
            tokenizer.mark_special_tokens(field) if isinstance(field, str) else field for field in template
        )
        self.max_length = max_length
        self.max_sentence_length = max_sentence_length
        self.short_instruction = short_instruction or SHORT_ANSWER_INSTRUCTION
        # Consecutive prompts usually have the same image, and so the same sentences.
        self._sentence_lengths: dict[str, int] = {}

    def encode_prompt(
        self, prompt: Prompt, image_token_counts: Sequence[int], vector_token_count: int = 0
    ) -> TokenizedPrompt:
        """Tokenize `prompt` within `max_length`.

        To fit, sentences are shortened and then dropped, OCR's first. Next the evidence is dropped, and last the
        conversation is truncated.

        Args:
            image_token_counts: The number of tokens of each image.

        Raises:
            InputError: Truncation would leave no answer token, or the template takes fewer images.
        """
        image_count = len(image_token_counts)
        if image_count > 1 and not self.template.next_image:
            raise InputError(
                f"{prompt.example.location}: the conversation has {image_count} images, but the model's chat template "
                "supports only one"
            )
        token_counts = Counter[str]()
        sentences = {}
        for kind in prompt.sentences:
            sentence = self._shorten_sentence(prompt, kind, self.max_sentence_length)
            if self._count_tokens(sentence) <= self.max_sentence_length:
                sentences[kind] = sentence
            else:
                token_counts["over_limit"] += 1

        while True:
            turns = prompt.build_turns(escape_detection_text)
            input_ids, loss_mask = self._tokenize_turns(
                turns, sentences.values(), image_token_counts, vector_token_count
            )
            excess_count = len(input_ids) - self.max_length
            if excess_count <= 0:
                break
            if sentences:
                if not self._shorten_last_sentence(prompt, sentences, excess_count):
                    sentences.popitem()
                    token_counts["gave_way"] += 1
            elif any(prompt.evidence):
                prompt = prompt._replace(evidence=())
                token_counts["gave_way"] += 1
            elif loss_mask[: self.max_length].any():
                token_counts["cut"] = 1
                break
            else:
                images = f"{image_count} images" if image_count > 1 else "image"
                raise InputError(
                    f"{prompt.example.location}: the {images} ({sum(image_token_counts)} tokens) and the question "
                    f"leave no room for an answer within model.max_length, {self.max_length}"
                )

        token_counts["shortened"] = sum(sentence != prompt.sentences[kind] for kind, sentence in sentences.items())
        token_counts.update({kind: self._count_tokens(sentence) for kind, sentence in sentences.items()})
        nonzero_counts = Counter({key: count for key, count in token_counts.items() if count})
        fitted_prompt = prompt._replace(sentences=sentences, token_counts=nonzero_counts)
        return TokenizedPrompt(input_ids[: self.max_length], loss_mask[: self.max_length], fitted_prompt)

    def _shorten_last_sentence(self, prompt: Prompt, sentences: dict[str, str], excess_count: int) -> bool:
        """Shorten, in `sentences`, the last one that has a shorter form. Return False if none has."""
        for kind in reversed(sentences):
            length = self._count_tokens(sentences[kind])
            shortened_sentence = self._shorten_sentence(prompt, kind, length - excess_count)
            if self._count_tokens(shortened_sentence) < length:
                sentences[kind] = shortened_sentence
                return True
        return False

    def _shorten_sentence(self, prompt: Prompt, kind: str, max_tokens: int) -> str:
        """Return the longest form of a sentence that has at most `max_tokens`, or else its shortest form."""
        sentence = prompt.sentences[kind]
        if kind in prompt.shorteners:
            for limit in SHORTENING_LIMITS:
                if self._count_tokens(sentence) <= max_tokens:
                    break
                sentence = prompt.shorteners[kind](limit)
        return sentence

    def _count_tokens(self, sentence: str) -> int:
        if sentence not in self._sentence_lengths:
            if len(self._sentence_lengths) > MAX_CACHED_SENTENCE_LENGTHS:
                self._sentence_lengths.clear()
            token_ids, _ = self.tokenizer.encode_text(escape_detection_text(sentence), add_special_tokens=False)
            self._sentence_lengths[sentence] = len(token_ids)
        return self._sentence_lengths[sentence]

    def _tokenize_turns(
        self, turns: Sequence[str], sentences: Iterable[str], image_token_counts: Sequence[int], vector_token_count: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the input IDs and the loss mask. The text is tokenized in one piece, as a processor does it."""
        template = self.template
        text = template.preamble + template.format_image_prefix(len(image_token_counts))
        if vector_token_count:
            text += VECTOR_MARK
        text += "".join(f"{escape_detection_text(sentence)}\n" for sentence in sentences)
        answer_spans = []
        for question_index in range(0, len(turns), 2):
            has_follow_up = question_index + 2 < len(turns)
            history_prefix = template.history_answer_prefix if has_follow_up else None
            if template.includes_question:
                if question_index > 0:
                    text += template.turn_separator
                text += sanitize_text(turns[question_index].replace(SHORT_ANSWER_INSTRUCTION, self.short_instruction))
                text += history_prefix or template.generation_prompt
            if question_index + 1 < len(turns):
                answer_start = len(text)
                if not history_prefix:
                    text += template.answer_prefix
                text += sanitize_text(turns[question_index + 1]) + template.answer_suffix
                answer_spans.append((answer_start, len(text)))

        input_ids, offsets = self.tokenizer.encode_text(text[: MAX_CHARACTERS_PER_TOKEN * self.max_length])
        token_ends = offsets[:, 1]
        loss_mask = np.zeros(len(input_ids), dtype=bool)
        for start, stop in answer_spans:
            loss_mask |= (token_ends > start) & (token_ends <= stop)
        repeat_counts = np.where(input_ids == VECTOR_SLOT, vector_token_count, 1)
        repeat_counts[input_ids == IMAGE_SLOT] = image_token_counts
        return input_ids.repeat(repeat_counts), loss_mask.repeat(repeat_counts)
