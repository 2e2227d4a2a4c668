"""How a model's `generation_config.json` applies: identically with and without prefix sharing, and in a model card.

Decoding is greedy. The settings that modify logits are obeyed, and those that select another strategy are overridden.
"""

from typing import Any

# Arguments of `generate` that select greedy search, ended by a stop token or by `max_new_tokens`.
GREEDY_OPTIONS: dict[str, Any] = {
    "do_sample": False,
    "num_beams": 1,
    "num_return_sequences": 1,
    "return_dict_in_generate": False,
    "assistant_early_exit": None,
    "dola_layers": None,
    "force_words_ids": None,
    "guidance_scale": None,
    "max_time": None,
    "penalty_alpha": None,
    "prompt_lookup_num_tokens": None,
    "stop_strings": None,
    "token_healing": None,
    "use_mtp": None,
}

# The settings that add a logits processor to greedy search, each with the value that adds none.
LOGITS_SETTINGS: dict[str, Any] = {
    "bad_words_ids": None,
    "begin_suppress_tokens": [],
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1.0,
    "exponential_decay_length_penalty": None,
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "min_length": 0,
    "min_new_tokens": 0,
    "no_repeat_ngram_size": 0,
    "remove_invalid_values": False,
    "repetition_penalty": 1.0,
    "sequence_bias": None,
    "suppress_tokens": [],
    "watermarking_config": None,
}


def get_logits_settings(generation_config: Any) -> dict[str, Any]:
    """Return the entries of `LOGITS_SETTINGS` that are in effect, with their configured values."""
    values = generation_config.to_dict()
    return {name: values[name] for name, neutral in LOGITS_SETTINGS.items() if values[name] not in (None, neutral)}


def get_eos_token_ids(generation_config: Any) -> list[int]:
    configured = generation_config.eos_token_id
    return [configured] if isinstance(configured, int) else list(configured or [])


def get_generate_options(stop_token_ids: list[int], max_new_tokens: int) -> dict[str, Any]:
    """Return the arguments with which transformers' `generate` decodes as the shared-prefix path does."""
    return GREEDY_OPTIONS | {
        "eos_token_id": stop_token_ids,
        "pad_token_id": stop_token_ids[0],
        "max_new_tokens": max_new_tokens,
    }


def get_required_overrides(generation_config: Any, stop_token_ids: list[int]) -> dict[str, Any]:
    """Return the shortest arguments with which `generate` decodes as detinfuse does under `generation_config`."""
    overrides: dict[str, Any] = {"do_sample": False}
    for name, value in GREEDY_OPTIONS.items():
        if getattr(generation_config, name) not in (None, value):
            overrides[name] = value
    if set(stop_token_ids) != set(get_eos_token_ids(generation_config)):
        overrides["eos_token_id"] = stop_token_ids
    return overrides
