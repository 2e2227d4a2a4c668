"""The model's answers from before fine-tuning, as training targets that keep it from forgetting."""

import json
import random
from collections.abc import Sequence
from string import ascii_uppercase

from detinfuse.benchmarks.multiple_choice import build_choice_prompt
from detinfuse.data.examples import Example
from detinfuse.models import decoding
from detinfuse.models.builder import ModelBuilder
from detinfuse.models.prompts.prompt import Prompt
from detinfuse.models.vlm import Vlm
from detinfuse.utils import track_progress
from detinfuse.utils.cache import DiskCache, compute_fingerprint
from detinfuse.utils.distributed import DistributedContext

OPTION_COUNT = 4


def generate_base_answers(
    batches: Sequence[Sequence[Example]],
    max_new_tokens: int,
    vlm: Vlm,
    builder: ModelBuilder,
    distributed: DistributedContext,
) -> list[str]:
    """Return the answer to each example of each batch, without detections. Each batch is one cache entry."""
    packer = builder.create_packer()
    cache = DiskCache("rehearsal", builder.get_cache_key(False))

    def get_answers(index: int) -> list[str]:
        batch = batches[index]
        first_digest, *other_digests = dict.fromkeys(example.image.digest for example in batch if example.image)
        key = f"{first_digest}-{compute_fingerprint([example.turns[0] for example in batch] + other_digests)}"
        content = cache.get(key)
        if not content:
            prompts = [Prompt(example, {}, {}, {}) for example in batch]
            texts = decoding.generate_answers(
                vlm.to(distributed.device), packer.build_generation_batch(prompts, max_new_tokens)
            )
            content = json.dumps(texts).encode()
            cache.put(key, content)
        return json.loads(content)

    # Each rank generates its shard first, and then reads the other shards from the cache.
    shard = (index for indices in distributed.iter_shards(list(range(len(batches)))) for index in indices)
    answers = {
        index: get_answers(index)
        for index in track_progress(shard, "Rehearsing", len(batches) // distributed.world_size)
    }
    return [text for index in range(len(batches)) for text in answers.get(index) or get_answers(index)]


def build_choice_turns(
    question: str, answer: str, pools: Sequence[Sequence[str]], rng: random.Random
) -> tuple[str, str]:
    """Return `question` with options, and the letter of `answer`.

    The other options come from the first of `pools`, and from the next if it has too few. The model's own letter would
    be a poor target, since a small model favors one letter.
    """
    others = [other for pool in pools for other in rng.sample(pool, min(OPTION_COUNT, len(pool)))]
    options = list(dict.fromkeys([answer, *others]))[:OPTION_COUNT]
    rng.shuffle(options)
    return build_choice_prompt(question, options), ascii_uppercase[options.index(answer)]
