"""Run one Python baseline for cpu_benchmark.py, in the baselines' virtual environment, and print its result as JSON."""

import argparse
import json
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
import transformers
from measurement import read_jsonl
from PIL import Image

GLOBAL_BATCH_SIZE = 32


def load_model(arguments: argparse.Namespace) -> tuple[Any, Any]:
    """Return SmolVLM and its processor, configured for one 512-pixel tile per image as in detinfuse."""
    dtype = {"fp32": torch.float32, "bf16": torch.bfloat16}[arguments.precision]
    processor = transformers.AutoProcessor.from_pretrained(
        arguments.model, do_image_splitting=False, size={"longest_edge": 512}
    )
    return transformers.AutoModelForImageTextToText.from_pretrained(arguments.model, dtype=dtype), processor


class ProcessorAdapter:
    """Adapts lmms-eval's processor calls to transformers 5, which rejects `audios` and a flat list of images."""

    def __init__(self, processor: Any) -> None:
        processor.tokenizer.padding_side = "left"
        self.processor = processor
        self.apply_chat_template = processor.apply_chat_template
        self.batch_decode = processor.batch_decode

    def __call__(self, images: list[Any], videos: Any, audios: Any, **options: Any) -> Any:
        return self.processor(images=[[image] for image in images], **options)


def write_lmms_eval_task(directory: Path, rows_path: Path, max_new_tokens: int) -> None:
    """Define the lmms-eval task "speed", which asks the prompts in `rows_path`."""
    (directory / "speed_task.py").write_text(
        "from PIL import Image\nload_images = lambda doc: [Image.open(doc['image']).convert('RGB')]"
    )
    task_config = {
        "task": "speed",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(rows_path)}, "cache_dir": str(directory)},
        "test_split": "test",
        "output_type": "generate_until",
        "doc_to_text": "prompt",
        "doc_to_target": "answer",
        "generation_kwargs": {"max_new_tokens": max_new_tokens, "temperature": 0},
        "metric_list": [{"metric": "exact_match", "aggregation": "mean", "higher_is_better": True}],
    }
    lines = [f"{key}: {json.dumps(value)}" for key, value in task_config.items()]
    lines.append("doc_to_visual: !function speed_task.load_images")
    (directory / "speed.yaml").write_text("\n".join(lines))


def run_lmms_eval(arguments: argparse.Namespace) -> dict[str, Any]:
    from lmms_eval.evaluator import simple_evaluate
    from lmms_eval.models.chat.huggingface import Huggingface
    from lmms_eval.tasks import TaskManager

    wrapper = Huggingface(arguments.model, device="cpu", device_map="cpu", batch_size=arguments.batch_size)
    # lmms-eval always loads the model in bf16, so it is replaced with one in the requested precision.
    del wrapper._model
    wrapper._model, processor = load_model(arguments)
    wrapper.processor = ProcessorAdapter(processor)
    wrapper._tokenizer.eos_token = "<end_of_utterance>"
    with tempfile.TemporaryDirectory() as task_directory:
        write_lmms_eval_task(Path(task_directory), arguments.rows, arguments.max_new_tokens)
        manager = TaskManager(include_path=task_directory, include_defaults=False)
        start_time = time.perf_counter()
        results = simple_evaluate(wrapper, tasks=["speed"], task_manager=manager, bootstrap_iters=0, verbosity="ERROR")
        seconds = time.perf_counter() - start_time
    answers = []
    for sample in sorted(results["samples"]["speed"], key=lambda sample: sample["doc_id"]):
        response = sample["filtered_resps"]
        answers.append((response if isinstance(response, str) else response[0]).strip())
    return {"seconds": seconds, "answers": answers}


def run_generate_loop(arguments: argparse.Namespace) -> dict[str, Any]:
    """Call transformers' `generate` once per question. The caller times the entire process."""
    model, processor = load_model(arguments)
    answers = []
    for row in read_jsonl(arguments.rows):
        content = [{"type": "image"}, {"type": "text", "text": row["prompt"]}]
        text = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
        inputs = processor(text=text, images=[Image.open(row["image"]).convert("RGB")], return_tensors="pt")
        output_ids = model.generate(**inputs, do_sample=False, max_new_tokens=arguments.max_new_tokens)
        answer_ids = output_ids[0, inputs["input_ids"].shape[1] :]
        answers.append(processor.decode(answer_ids, skip_special_tokens=True).strip())
    return {"answers": answers}


def run_trl(arguments: argparse.Namespace) -> dict[str, Any]:
    """Train for one epoch with the LoRA settings and the global batch size of smolvlm_ftbi.yaml."""
    import datasets
    from peft import LoraConfig
    from trl import SFTConfig, SFTTrainer

    model, processor = load_model(arguments)
    records = [
        {
            "image": row["image"],
            "prompt": [{"role": "user", "content": row["prompt"]}],
            "completion": [{"role": "assistant", "content": row["answer"]}],
        }
        for row in read_jsonl(arguments.rows)
    ]
    dataset = datasets.Dataset.from_list(records).cast_column("image", datasets.Image())
    lora_config = LoraConfig(r=16, lora_alpha=32, target_modules=r".*text_model.*\.(q|k|v|o|gate|up|down)_proj")
    with tempfile.TemporaryDirectory() as output_directory:
        config = SFTConfig(
            output_directory,
            per_device_train_batch_size=arguments.batch_size,
            gradient_accumulation_steps=GLOBAL_BATCH_SIZE // arguments.batch_size,
            num_train_epochs=1,
            learning_rate=4e-4,
            use_cpu=True,
            bf16=arguments.precision == "bf16",
            # TRL enables it by default, which is slower.
            gradient_checkpointing=False,
            max_length=None,
            save_strategy="no",
            report_to="none",
        )
        trainer = SFTTrainer(model, config, train_dataset=dataset, processing_class=processor, peft_config=lora_config)
        start_time = time.perf_counter()
        trainer.train()
        return {"seconds": time.perf_counter() - start_time}


def main() -> None:
    baselines = {"lmms-eval": run_lmms_eval, "generate": run_generate_loop, "TRL": run_trl}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("baseline", choices=baselines)
    parser.add_argument("model", help="the model's directory")
    parser.add_argument("precision", choices=["fp32", "bf16"])
    parser.add_argument("batch_size", type=int)
    parser.add_argument("rows", type=Path, help="JSON Lines with `image`, `prompt` and `answer`")
    parser.add_argument("max_new_tokens", type=int)
    arguments = parser.parse_args()
    # The newline ends any unfinished progress bar, so that the result is on a line of its own.
    print("\n" + json.dumps(baselines[arguments.baseline](arguments)))


if __name__ == "__main__":
    main()
