"""A generation config has the same effect with and without prefix sharing, in `generate` and in the model card."""

from pathlib import Path

import pytest
import stock
import transformers
from model_helpers import (
    answer_prompts,
    copy_with_generation_config,
    create_model_builder,
    generate_stock_answers,
    make_prompt,
)
from PIL import Image
from scenes import draw_scene, read_lines

from detinfuse.data.images import require_images

MAX_NEW_TOKENS = 8


def generate_answers(model_directory, prompts, **model_settings):
    return answer_prompts(create_model_builder(model_directory, **model_settings), prompts, MAX_NEW_TOKENS)


@pytest.fixture
def prompts(tmp_path):
    images = require_images([draw_scene(tmp_path / f"{index}.png", index) for index in (1, 2)])
    questions = ["Is there a red square?", "Is there a zebra, or quite a few?", "How many?"]
    return [make_prompt(image, [question]) for image in images for question in questions]


@pytest.mark.parametrize(
    "settings",
    [
        {"repetition_penalty": 1.5, "do_sample": True, "temperature": 0.1},
        {"no_repeat_ngram_size": 1, "min_new_tokens": 4, "begin_suppress_tokens": list(range(150))},
        {"encoder_repetition_penalty": 1.5, "suppress_tokens": list(range(100, 200)), "forced_eos_token_id": 40},
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_both_paths_process_logits_as_generate_does(model, prompts, settings):
    directory = copy_with_generation_config(model("qwen"), settings)
    reference = transformers.AutoModelForImageTextToText.from_pretrained(directory)
    processor = stock.load_processor(directory)
    expected = generate_stock_answers(reference, processor, prompts, MAX_NEW_TOKENS)

    assert generate_answers(model("qwen"), prompts) != expected
    assert generate_answers(directory, prompts) == expected
    assert generate_answers(directory, prompts, shared_prefix=False) == expected
    assert create_model_builder(directory).get_cache_key()["generation_config"].items() <= settings.items()


def test_both_paths_ignore_other_decoding_strategies(model, prompts):
    settings = {"num_beams": 2, "num_return_sequences": 2, "guidance_scale": 3.0, "stop_strings": ["e"], "max_time": 0}
    directory = copy_with_generation_config(model("qwen"), settings)
    expected = generate_answers(model("qwen"), prompts)

    assert generate_answers(directory, prompts) == expected
    assert generate_answers(directory, prompts, shared_prefix=False) == expected


def test_the_model_card_generates_the_tested_answers(cli, recipe, model, table, capsys):
    directory = copy_with_generation_config(model("qwen"), {"repetition_penalty": 1.5, "num_beams": 3})
    cli("fit", "--config", recipe, "--model.name", directory, "--trainer.max_steps", 1, "--out", "run")
    cli("test", "--run", "run", "--out", "run", "--testing.max_new_tokens", 64)
    cli("export", "--run", "run", "--out", "exported", "--merged")
    snippet = Path("exported/README.md").read_text().partition("```python\n")[2].partition("\n```")[0]

    for record in read_lines(Path("run/predictions/custom.jsonl"))[:3]:
        variables = {
            "EXPORT_DIRECTORY": "exported",
            "image": Image.open(table.parent / record["image"]),
            "detections": record["detections"],
            "question": record["prompt"],
        }
        exec(snippet, variables)
        reply = capsys.readouterr().out.rpartition("<|im_start|>assistant\n")[2]
        stop_texts = variables["processor"].batch_decode(
            [[token_id] for token_id in variables["model"].generation_config.eos_token_id]
        )
        assert record["text"] in [reply[:-1].removesuffix(stop_text).strip() for stop_text in stop_texts]


def test_the_model_card_stops_at_the_templates_end_token(cli, recipe, model):
    directory = copy_with_generation_config(model("qwen"), {"eos_token_id": 40})
    cli("fit", "--config", recipe, "--model.name", directory, "--trainer.max_steps", 1, "--out", "run")
    cli("export", "--run", "run", "--out", "exported")
    end_token_id = transformers.AutoTokenizer.from_pretrained(directory).convert_tokens_to_ids("<|im_end|>")
    assert f"eos_token_id=[{end_token_id}, 40]" in Path("exported/README.md").read_text()
