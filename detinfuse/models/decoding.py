"""The generation loop, in which all branches of all prefix trees advance together, and new trees join at any step.

A branch is one `Generation`. It continues its tree from one of the tree's `logit_indices`.
"""

import itertools
import logging
import math
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from detinfuse.models.decoding_step import StepRunner
from detinfuse.models.generation import DecodingOptions, Generation
from detinfuse.models.generation_config import get_logits_settings
from detinfuse.models.json_grammar import SchemaError
from detinfuse.models.logits_processing import BranchLogitsProcessor
from detinfuse.models.packing import GenerationBatch, PackedSequence
from detinfuse.models.plain import PlainVlm
from detinfuse.models.prefill import run_prefill
from detinfuse.models.prefix_cache import PrefixCache
from detinfuse.models.token_selection import parse_step, select_tokens
from detinfuse.models.vlm import Vlm
from detinfuse.utils.errors import is_out_of_memory

logger = logging.getLogger(__name__)

# By device type, the number of steps between copies of the generated tokens to the host, each of which stalls a GPU.
SYNC_INTERVALS = {"cuda": 8}
# Tokens are also copied when an answer reaches one of these lengths, since most answers are short.
EARLY_SYNC_LENGTHS = (1, 2, 4, 8)
# A batch is planned before it is tokenized, and is split only if it exceeds its `max_tokens` by this factor.
BATCH_SIZE_TOLERANCE = 1.25


class Tree(NamedTuple):
    """A prefix tree, with one generation for each of its `logit_indices`."""

    sequence: PackedSequence
    generations: list[Generation]

    @property
    def is_finished(self) -> bool:
        return all(generation.is_finished for generation in self.generations)


class Decoder(ABC):
    """Decodes the generations that were added to it, by repeated calls of `run_step`."""

    def __init__(self) -> None:
        self._pending_trees = deque[Tree]()

    def add_generations(
        self, sequences: Sequence[PackedSequence], answer_indices: Sequence[int], generations: Sequence[Generation]
    ) -> None:
        """Queue `generations`. `answer_indices` are as in `GenerationBatch`, and may repeat to sample several times."""
        locations = [
            (tree_index, logit_index)
            for tree_index, sequence in enumerate(sequences)
            for logit_index in sequence.logit_indices.tolist()
        ]
        branches = [list[tuple[int, Generation]]() for _ in sequences]
        for answer_index, generation in zip(answer_indices, generations, strict=True):
            tree_index, logit_index = locations[answer_index]
            branches[tree_index].append((logit_index, generation))
        trees = []
        for sequence, tree_branches in zip(sequences, branches, strict=True):
            logit_indices, tree_generations = zip(*tree_branches, strict=True)
            trees.append(Tree(sequence._replace(logit_indices=torch.tensor(logit_indices)), list(tree_generations)))
        # Trees of similar length are admitted together, which minimizes padding.
        self._pending_trees += sorted(trees, key=lambda tree: -len(tree.sequence.input_ids))

    @property
    def is_busy(self) -> bool:
        return bool(self._pending_trees)

    @abstractmethod
    def run_step(self) -> None:
        """Advance the generations. After an exception, the decoder must not be used again."""


class TreeDecoder(Decoder):
    """Computes one token for every active branch at each step, with one KV cache.

    Args:
        max_tokens: A pending tree waits while it would raise the cache's size, padding included, above about this.
    """

    def __init__(self, vlm: Vlm, max_tokens: int, prefix_cache: PrefixCache | None) -> None:
        super().__init__()
        self._vlm = vlm
        self._max_tokens = BATCH_SIZE_TOLERANCE * max_tokens
        self._prefix_cache = prefix_cache
        self._sync_interval = SYNC_INTERVALS.get(vlm.device.type, 1)
        self._max_tree_count = math.inf
        self._clear_batch()

    def _clear_batch(self) -> None:
        self._step_runner = StepRunner(self._vlm)
        self._trees: list[Tree] = []
        # In the order of the cache's branches.
        self._generations: list[Generation] = []
        self._last_token_ids = torch.empty(0)
        self._unsynced_steps: list[Tensor] = []
        has_processors = get_logits_settings(self._vlm.family.generation_config)
        self._processor = BranchLogitsProcessor(self._vlm) if has_processors else None

    @property
    def is_busy(self) -> bool:
        return bool(self._pending_trees or self._generations)

    @torch.inference_mode()
    def run_step(self) -> None:
        """Admit the pending trees that fit, and compute one token for every branch.

        A batch that runs out of memory is decoded again from its start, with half as many trees at a time.
        """
        try:
            self._advance_batch()
        except (RuntimeError, MemoryError) as error:
            trees = [tree for tree in self._trees if not tree.is_finished]
            if len(trees) <= 1 or not is_out_of_memory(error):
                raise
            logger.warning(f"Out of memory while decoding {len(trees)} sequences together. Retrying in two halves.")
            self._max_tree_count = len(trees) // 2
            self._pending_trees.extendleft(reversed(trees))
            for generation in itertools.chain.from_iterable(tree.generations for tree in trees):
                if not generation.is_finished:
                    generation.clear_tokens()
            self._clear_batch()
        if not self.is_busy:
            self._max_tree_count = math.inf

    def _advance_batch(self) -> None:
        new_trees = self._admit_trees()
        if new_trees or any(generation.is_finished for generation in self._generations):
            self._sync_tokens()
        all_logits = []
        if self._generations:
            all_logits.append(self._step_runner.compute_logits(self._last_token_ids))
        if new_trees:
            all_logits.append(self._prefill_trees(new_trees))
        if not all_logits:
            return
        logits = torch.cat(all_logits) if len(all_logits) > 1 else all_logits[0]
        if self._processor:
            logits = self._processor.process_logits(logits)
        self._last_token_ids, step = select_tokens(logits, self._generations)
        if self._processor:
            self._processor.append_tokens(self._last_token_ids)
        self._unsynced_steps.append(step)
        if len(self._unsynced_steps) >= self._sync_interval or any(map(self._needs_sync, self._generations)):
            self._sync_tokens()

    def _admit_trees(self) -> list[Tree]:
        """Move the first pending trees that fit into the batch, and return them. An empty batch admits at least one."""
        lengths = list(self._step_runner.cache.lengths)
        new_trees = []
        while self._pending_trees and len(lengths) < self._max_tree_count:
            tree = self._pending_trees[0]
            if not tree.is_finished:
                lengths.append(len(tree.sequence.input_ids))
                if len(lengths) > 1 and len(lengths) * max(lengths) > self._max_tokens:
                    break
                new_trees.append(tree)
            self._pending_trees.popleft()
        self._trees += new_trees
        return new_trees

    def _prefill_trees(self, trees: list[Tree]) -> Tensor:
        for sequence, generations in trees:
            self._generations += generations
            if self._processor:
                self._processor.add_branches(sequence, [branch.options.max_new_tokens for branch in generations])
        sequences = [tree.sequence for tree in trees]
        with self._vlm.enable_autocast():
            return run_prefill(self._vlm, sequences, self._step_runner.cache, self._prefix_cache)

    def _needs_sync(self, generation: Generation) -> bool:
        """Return whether the host needs the last token of `generation` before the next step."""
        length = len(generation.token_ids) + len(self._unsynced_steps)
        return bool(generation.matcher) or length in EARLY_SYNC_LENGTHS or length >= generation.options.max_new_tokens

    def _sync_tokens(self) -> None:
        """Copy the new tokens to their generations, and remove the finished generations from the batch."""
        if self._unsynced_steps:
            rows_by_branch = torch.stack(self._unsynced_steps, 1).tolist()
            self._unsynced_steps = []
            for generation, rows in zip(self._generations, rows_by_branch, strict=True):
                for row in rows:
                    generation.append_token(parse_step(row))
        is_active = [not generation.is_finished for generation in self._generations]
        if all(is_active):
            return
        indices = self._step_runner.cache.keep_branches(is_active)
        self._trees = [tree for tree in self._trees if not tree.is_finished]
        self._generations = [self._generations[index] for index in indices]
        self._last_token_ids = self._last_token_ids[indices]
        if self._processor:
            self._processor.keep_branches(indices)


class PlainDecoder(Decoder):
    """Decodes one entire answer at each step, with transformers' `generate`."""

    def __init__(self, vlm: PlainVlm) -> None:
        super().__init__()
        self._vlm = vlm

    @torch.inference_mode()
    def run_step(self) -> None:
        sequence, [generation] = self._pending_trees.popleft()

        def force_selected_token(step_index: int, logits: Tensor) -> None:
            _, rows = select_tokens(logits, [generation])
            step = parse_step(rows[0].tolist())
            generation.append_token(step)
            logits.fill_(-math.inf)
            logits[0, step.token_id].fill_(0)

        if not generation.is_finished:
            max_new_tokens = generation.max_token_count
            self._vlm.generate_sequence(
                sequence, max_new_tokens, lambda token_id: not generation.is_finished, force_selected_token
            )
        # `generate` also ends at a stop token that a schema allowed as text.
        if not generation.is_finished:
            generation.error = SchemaError("the answer contains a stop token")
            generation.is_finished = True


def create_decoder(vlm: Vlm, max_tokens: int, prefix_cache: PrefixCache | None = None) -> Decoder:
    """Return the decoder for the path that `vlm` takes. The other arguments are those of `TreeDecoder`."""
    return PlainDecoder(vlm) if isinstance(vlm, PlainVlm) else TreeDecoder(vlm, max_tokens, prefix_cache)


def generate_answers(vlm: Vlm, batch: GenerationBatch) -> list[str]:
    """Return each prompt's greedy answer."""
    options = DecodingOptions(batch.max_new_tokens, top_token_count=0)
    prompts = dict(zip(batch.answer_indices, batch.prompts, strict=True))
    generations = {
        index: Generation(vlm.family, options, bool(prompts[index].last_evidence)) for index in sorted(prompts)
    }
    decoder = create_decoder(vlm, batch.max_tokens)
    decoder.add_generations(batch.sequences, list(generations), list(generations.values()))
    while decoder.is_busy:
        decoder.run_step()
    return [generations[index].get_output().text for index in batch.answer_indices]
