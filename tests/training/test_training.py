"""`fit`: which weights train, which files are saved, and which settings leave the result unchanged."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import official_layouts
import pytest
import safetensors.torch
import torch
import transformers
from PIL import Image
from scenes import draw_scene, make_conversation, read_lines, write_lines
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from training_helpers import assert_same_weights, compute_learning_rates, load_adapter_weights, stop_at

from detinfuse import Assistant
from detinfuse.config.benchmarks import BenchmarkConfig
from detinfuse.config.sources import read_config_sources
from detinfuse.config.training import TrainingConfig
from detinfuse.datamodules.conversation_dataset import ConversationDataset
from detinfuse.datamodules.schedule import StepSchedule, partition_by_cost
from detinfuse.datamodules.training_records import read_training_records
from detinfuse.inference.config_loader import resolve_config
from detinfuse.lightning_modules.vlm import VlmModule
from detinfuse.models.builder import ModelBuilder
from detinfuse.models.vlm import Vlm
from detinfuse.utils import InputError
from detinfuse.utils.nested import replace_nested


def load_first_moments(run):
    """Return AdamW's first moment, which after one step is the gradient times a constant."""
    state = torch.load(Path(run) / "checkpoints/training.ckpt")["optimizer_states"][0]["state"]
    return torch.cat([entry["exp_avg"].flatten() for entry in state.values()])


def test_ftbi_changes_only_lora_and_fills_the_run_directory(cli, recipe, table, before_step):
    snapshots = []

    def record_initial_weights(module):
        if not snapshots:
            parameters = dict(module.named_parameters())
            snapshots.append((parameters, {name: weight.clone() for name, weight in parameters.items()}))

    before_step(record_initial_weights)
    cli("fit", "--config", recipe, "--out", "run", "--training.epochs", 3, "--training.validation", f"[custom={table}]")
    [(parameters, initial_weights)] = snapshots
    changed = {name for name, weight in parameters.items() if not torch.equal(weight, initial_weights[name])}
    assert changed == {name for name, weight in parameters.items() if weight.requires_grad}
    assert len(changed) == 2 * 7 * 2 and all("language_model" in name and ".lora_" in name for name in changed)
    assert torch.load("run/checkpoints/training.ckpt")["state_dict"].keys() == changed

    record = json.loads(Path("run/run.json").read_text())["parts"]["fit"]
    assert record["training"]["epochs"][-1]["loss"] < 0.8 * record["training"]["epochs"][0]["loss"]
    assert record["training"]["tokens"]["conversations"] == 3 * 14
    assert (
        0
        < record["training"]["tokens"]["objects"]["mean"]
        < record["training"]["tokens"]["objects"]["mean_when_present"]
    )
    assert {"detecting objects", "loading", "training"} <= record["seconds"].keys()
    assert list(json.loads(Path("run/scores.json").read_text())["validation"]) == ["4", "8", "12"]
    tags = EventAccumulator("run/tensorboard").Reload().Tags()
    assert {"train/loss", "train/rate/lora", "train/tokens_per_second", "val/custom"} <= set(tags["scalars"])
    assert "samples_training/1" in tags["images"] and "samples_custom/1/text_summary" in tags["tensors"]


def test_the_learning_rate_follows_the_schedule_at_each_step_of_each_stage(cli, rbi, rates):
    cli("fit", "--config", rbi, "--training.epochs", 2, "--training.warmup", 0.25)
    assert rates == pytest.approx(compute_learning_rates(0.01, 1, 3) + compute_learning_rates(0.01, 2, 8))


def test_validation_test_and_the_export_are_one_model_in_bf16(cli, recipe, table, monkeypatch):
    hidden_states = []
    forward = Vlm.forward

    def record_forward(vlm, *arguments):
        output = forward(vlm, *arguments)
        if not vlm.training:
            hidden_states.append(output.float())
        return output

    def collect_hidden_states(*arguments):
        hidden_states.clear()
        cli(*arguments)
        return torch.cat(hidden_states)

    monkeypatch.setattr(Vlm, "forward", record_forward)
    # At this learning rate, most updates are smaller than bf16's resolution.
    flags = ["--model.precision", "bf16", "--training.lora_lr", 3e-4, "--training.validation", f"[custom={table}]"]
    validation_states = collect_hidden_states("fit", "--config", recipe, *flags, "--out", "run")
    assert torch.equal(collect_hidden_states("test", "--run", "run"), validation_states)
    assert not torch.equal(collect_hidden_states("test", "--run", "run", "--model.adapter", "null"), validation_states)
    cli("export", "--run", "run", "--out", "adapter")
    assert torch.equal(
        collect_hidden_states("test", "--run", "adapter", "--benchmark", f"custom={table}"), validation_states
    )

    cli("export", "--run", "run", "--out", "merged", "--merged")
    base = transformers.AutoModelForImageTextToText.from_pretrained(
        resolve_config(read_config_sources(recipe)).model.name
    )
    merged = transformers.AutoModelForImageTextToText.from_pretrained("merged")
    name = "model.language_model.layers.0.mlp.up_proj"
    lora_a, lora_b = (load_adapter_weights("run")[f"base_model.model.{name}.lora_{part}.weight"] for part in "AB")
    update = merged.get_submodule(name).weight - base.get_submodule(name).weight.bfloat16().float()
    torch.testing.assert_close(update, 2 * lora_b @ lora_a, atol=2e-7, rtol=0)
    assert "precision: fp32" in cli("test", "--run", "merged", "--print_config")


@pytest.mark.slow
@pytest.mark.parametrize("method", ["forkserver", "spawn"])
def test_loader_workers_start_without_fork(cli, recipe, tmp_path, method):
    official_layouts.mmbench(tmp_path / "mmbench")
    fit = ["fit", "--config", str(recipe), "--training.validation", "[mmbench=mmbench]"]
    script = f"import multiprocessing as m, detinfuse.cli; m.set_start_method('{method}'); detinfuse.cli.main()"
    subprocess.run([sys.executable, "-c", script, *fit, "--workers", "1", "--out", "workers"], check=True)
    cli(*fit, "--out", "plain")
    assert_same_weights("plain", "workers")
    assert Path("plain/scores.json").read_text() == Path("workers/scores.json").read_text()


def test_dropout_is_on_and_checkpointing_recomputes_in_step_one(cli, recipe, before_step):
    calls = []

    def add_dropout_hook(module):
        layer = module.vlm.language_model.layers[0].self_attn.q_proj.lora_dropout["default"]
        layer.register_forward_hook(lambda _, inputs, output: calls.append(torch.equal(inputs[0], output)))

    before_step(add_dropout_hook)
    flags = ["--config", recipe, "--model.lora.dropout", 0.5, "--trainer.max_steps", 1]
    cli("fit", *flags, "--out", "plain")
    assert calls == [False]
    cli("fit", *flags, "--out", "recomputed", "--training.gradient_checkpointing", "true")
    assert calls == [False] * 3
    torch.testing.assert_close(load_first_moments("plain"), load_first_moments("recomputed"))


@pytest.fixture
def single_step_fit(recipe, table):
    """The arguments of a `fit` that takes one unclipped step on conversations of very different lengths."""
    records = [
        make_conversation("images/1.png", "<image>\nWhy?", "No"),
        make_conversation("images/1.png", "How?\n<image>", "Yes " * 100),
        make_conversation(None, "Hi", "Yes"),
    ]
    train_path = write_lines(table.with_name("talk.json"), [records])
    return ["fit", "--config", recipe, "--train", train_path, "--training.max_grad_norm", 1e6]


def assert_same_gradient(actual_run, expected_run):
    assert (load_first_moments(actual_run) - load_first_moments(expected_run)).norm() < 1e-4 * load_first_moments(
        expected_run
    ).norm()


def test_micro_batches_and_branches_give_one_gradient(cli, single_step_fit):
    cli(*single_step_fit, "--out", "full_batch")
    cli(*single_step_fit, "--out", "micro_batches", "--training.micro_batch_tokens", 1)
    cli(*single_step_fit, "--out", "rows", "--training.max_branches", 1, "--workers", 1)
    assert_same_gradient("micro_batches", "full_batch")
    assert_same_gradient("rows", "full_batch")


@pytest.mark.slow
def test_two_ranks_give_the_gradient_of_one_process(cli, process, single_step_fit):
    cli(*single_step_fit, "--out", "one_process")
    process(*single_step_fit, "--out", "two_ranks", "--trainer.devices", 2, "--training.micro_batch_tokens", 1)
    assert_same_gradient("two_ranks", "one_process")


def test_a_run_stopped_at_step_3_of_8_equals_an_uninterrupted_one(cli, recipe, table, before_step):
    flags = ["--config", recipe, "--training.epochs", 2, "--training.checkpoint_steps", 1, "--model.lora.dropout", 0.2]
    flags += ["--detection.noise", "{dropout: 0.3, misses: 0.3}", "--training.validation", f"[custom={table}]"]
    cli("fit", *flags, "--out", "uninterrupted")
    before_step(stop_at(3))
    with pytest.raises(InputError, match="stopped by the test"):
        cli("fit", *flags, "--out", "resumed")
    with pytest.raises(InputError, match="not finished"):
        cli("test", "--run", "resumed")
    steps = []
    before_step(lambda module: steps.append(module.global_step))
    cli("fit", *flags, "--out", "resumed")
    assert steps == [3, 4, 5, 6, 7]
    assert_same_weights("uninterrupted", "resumed")
    assert Path("resumed/scores.json").read_text() == Path("uninterrupted/scores.json").read_text()


def test_rbi_resumes_in_each_stage_and_in_a_new_process(cli, process, rbi, before_step):
    trainable = []

    def record_trainable_parts(module):
        names = [name for name, parameter in module.named_parameters() if parameter.requires_grad]
        trainable.append({"lora" if "lora" in name else name.split(".")[3] for name in names})

    before_step(record_trainable_parts)
    cli("fit", "--config", rbi, "--out", "uninterrupted")
    assert trainable == [{"multi_modal_projector"}] * 3 + [{"multi_modal_projector", "lora"}] * 4
    for stage in ("pretraining", "training"):
        before_step(stop_at(2, stage))
        with pytest.raises(InputError, match="stopped by the test"):
            cli("fit", "--config", rbi, "--out", "resumed")
    process("fit", "--config", rbi, "--out", "resumed")
    assert_same_weights("uninterrupted", "resumed")
    assert sum("multi_modal_projector" in name for name in load_adapter_weights("resumed")) == 4


@pytest.mark.slow
def test_each_strategy_and_feeding_answers_in_a_new_process_as_it_did_in_training(
    cli, process, recipe, rbi, model, table, monkeypatch
):
    arms = {
        "ftbi": [recipe],
        "qwen": [recipe, "--model.name", model("qwen"), "--detection.frame", "padded"],
        "rbi": [rbi],
        "mlp": [rbi, "--detection.feeding", "mlp"],
        "cross_attention": [rbi, "--detection.feeding", "cross_attention"],
    }
    validation_answers = {}
    validation_step = VlmModule.validation_step

    def record_answers(module, batch, batch_idx):
        outputs = validation_step(module, batch, batch_idx)
        validation_answers[name] |= dict(zip(batch.question_indices, outputs["answers"], strict=True))
        return outputs

    monkeypatch.setattr(VlmModule, "validation_step", record_answers)
    for name, flags in arms.items():
        validation_answers[name] = {}
        cli("fit", "--config", *flags, "--out", name, "--training.validation", f"[custom={table}]")
    script = (
        "import sys, detinfuse.cli as cli\nfor r in sys.argv[1:]: cli.run_command(['test', '--run', r, '--out', r])"
    )
    subprocess.run([sys.executable, "-c", script, *arms], check=True)
    for name in arms:
        records = read_lines(Path(name) / "predictions/custom.jsonl")
        assert dict(enumerate(record["text"] for record in records)) == validation_answers[name], name
        assert any(record["detections"] for record in records) == (name in ("ftbi", "qwen", "rbi"))
    for name in ("mlp", "cross_attention"):
        assistant = Assistant.from_run(name)
        infused_replies = assistant.ask(table.parent / "images/3.png", "What?", "Why?", detections=True)
        plain_replies = assistant.ask(table.parent / "images/3.png", "What?", "Why?", detections=False)
        assert [reply.answer for reply in infused_replies] != [reply.answer for reply in plain_replies]


def test_an_adapter_that_does_not_match_the_model_is_rejected(cli, trained_run, model):
    with pytest.raises(InputError, match="detection.frame: was image, is now padded"):
        cli("test", "--run", "run", "--detection.frame", "padded")
    with pytest.raises(InputError, match="model.name: was"):
        cli("test", "--run", "run", "--model.name", model("qwen"))
    renamed = {name.replace("layers.1", "blocks.1"): weight for name, weight in load_adapter_weights("run").items()}
    safetensors.torch.save_file(renamed, "renamed")
    Path("renamed").replace("run/adapter/adapter_model.safetensors")
    with pytest.raises(InputError, match="do not fit the model:\n  missing: "):
        cli("test", "--run", "run")


def test_fit_starts_from_an_earlier_runs_adapter(cli, recipe, trained_run):
    cli("fit", "--config", recipe, "--out", "second", "--model.adapter", trained_run, "--training.lora_lr", 1e-7)
    assert_same_weights(trained_run, "second", tolerance=1e-3)


def test_a_loss_that_is_not_finite_keeps_the_last_good_checkpoint(cli, recipe, before_step):
    before_step(
        lambda module: module.global_step == 2 and module.vlm.language_model.norm.weight.data.fill_(float("inf"))
    )
    with pytest.raises(InputError, match="not finite at step 3"):
        cli("fit", "--config", recipe, "--out", "run", "--training.checkpoint_steps", 1)
    checkpoint = torch.load("run/checkpoints/training.ckpt")
    assert checkpoint["global_step"] == 2 and all(
        weight.isfinite().all() for weight in checkpoint["state_dict"].values()
    )


def test_broken_images_are_listed_at_once_or_skipped(cli, recipe, table):
    images = table.parent / "images"
    Image.new("P", (30, 30)).save(images / "gif.jpg", "GIF")
    Image.new("P", (20, 30)).save(images / "renamed.gif")
    Image.open(images / "1.png").save(images / "cut.jpg")
    (images / "cut.jpg").write_bytes((images / "cut.jpg").read_bytes()[:1200])
    names = ["gif.jpg", "gone.jpg", "renamed.jpg", "cut.jpg"]
    records = [make_conversation(f"images/{name}", "<image>\nWhy?", "So") for name in names] + [
        make_conversation(None, "Hi", "Yes")
    ]
    flags = ["--config", recipe, "--train", write_lines(table.with_name("mix.json"), [records]), "--out", "run"]
    with pytest.raises(
        InputError, match=r"(?s)2 training records.*mix.json, record 2: .*gone.jpg.*record 4: .*cut.jpg"
    ):
        cli("fit", *flags, "--model.name", "./no-model-is-looked-for")
    cli("fit", *flags, "--training.skip_broken_images", "true")
    assert [line.split(": ")[0][-8:] for line in Path("run/skipped_training.txt").read_text().splitlines()] == [
        "record 2",
        "record 4",
    ]
    assert json.loads(Path("run/run.json").read_text())["parts"]["fit"]["training"]["tokens"]["conversations"] == 3


@pytest.mark.parametrize(
    ("record", "message"),
    [
        (make_conversation(None, "Only a question"), "no answer to learn from"),
        (
            {"conversations": [{"from": "human", "value": "a"}, {"from": "human", "value": "b"}]},
            "turn 2: expected a turn from gpt",
        ),
        ({"conversations": "text"}, "must be a list"),
        (make_conversation([f"{index}.png" for index in range(9)], "a", "b"), "9 images, but the limit is 8"),
    ],
)
def test_a_malformed_conversation_names_its_record(tmp_path, record, message):
    file = write_lines(tmp_path / "mix.json", [[make_conversation(None, "a", "b"), record]])
    with pytest.raises(InputError, match=f"mix.json, record 2.*{message}"):
        ConversationDataset(TrainingConfig([str(file)]), BenchmarkConfig())


def test_the_real_mixs_records_are_read(shared):
    records = list(
        read_training_records(
            shared / "goldens/llava_mix665k/llava_v1_5_mix665k.slice.json", Path("/data"), BenchmarkConfig()
        )
    )
    assert len(records) == 42 and not any(
        "<image>" in turn or turn != turn.strip() for _, record in records for turn in record.turns
    )
    assert (records[0][0], list(records[0][1].turns[1:3])) == (
        ["/data/gqa/images/17.jpg"],
        ["Left", "What kind of furniture is to the left of the mouse in the middle?"],
    )


def test_a_table_has_the_same_prompts_in_training_and_testing(cli, untrained, tmp_path):
    draw_scene(tmp_path / "a.png", 1)
    references = [{"answer": 3}, {"answers": ["x", "y", "y"]}, {"choices": ["cat", "dog"], "answer": "dog"}]
    rows = [{"image": "a.png", "question": "Which?", **reference} for reference in references]
    table = write_lines(tmp_path / "table.jsonl", rows)
    cli("test", "--config", untrained, "--benchmark", f"custom={table}", "--out", "out")
    prompts = [record["prompt"] for record in read_lines(Path("out/predictions/custom.jsonl"))]
    conversations = ConversationDataset(TrainingConfig([str(table)]), BenchmarkConfig())
    assert [example.turns for example in conversations] == list(zip(prompts, "3yB", strict=True))


@pytest.mark.parametrize("strategy", ["ftbi", "rbi"])
@pytest.mark.parametrize(
    ("size", "hidden_size", "intermediate_size", "layer_count"), [("7b", 4096, 11008, 32), ("13b", 5120, 13824, 40)]
)
def test_the_papers_trainable_parameters_and_global_batch(
    model, strategy, size, hidden_size, intermediate_size, layer_count
):
    # The recipe's settings are applied to a model of the real shape on the meta device, so nothing is downloaded.
    local_model = {"model.name": model("llava"), "model.vision_tower": None, "detection.in_training": False}
    config = replace_nested(resolve_config(read_config_sources(f"{strategy}_{size}.yaml")), local_model)
    text_config = transformers.LlamaConfig(
        hidden_size=hidden_size,
        intermediate_size=intermediate_size,
        num_hidden_layers=layer_count,
        num_attention_heads=layer_count,
    )
    builder = ModelBuilder(config, "cpu", training=True)
    with torch.device("meta"):
        network = transformers.LlavaForConditionalGeneration(transformers.LlavaConfig(text_config=text_config))
        vlm = builder.attach_adapters(network)
    lora_size = layer_count * 128 * (8 * hidden_size + 3 * (hidden_size + intermediate_size))
    projector_size = (1024 + hidden_size + 2) * hidden_size
    # For each stage, the batch size and the parameter count at each learning rate.
    expected_stages = {
        "ftbi": [(128, {2e-4: lora_size})],
        "rbi": [(256, {1e-3: projector_size}), (128, {2e-4: lora_size, 2e-5: projector_size})],
    }
    for stage_name, (batch_size, expected_sizes) in zip(config.get_stages(), expected_stages[strategy], strict=True):
        module = VlmModule(config, stage_name, builder=builder, vlm=vlm)
        module.enable_gradients()
        sizes = {group["lr"]: sum(map(torch.numel, group["params"])) for group in module.get_parameter_groups()}
        assert sizes == expected_sizes
        trainable_size = sum(parameter.numel() for parameter in module.parameters() if parameter.requires_grad)
        assert trainable_size == sum(expected_sizes.values())
        stage = module.stage_config
        groups = StepSchedule(np.arange(1000) // 3, stage.batch_size, stage.max_branches, 0).get_groups(1)
        group_sizes = [len(group) for group in groups]
        for world_size in (1, 3, 8, 64):
            partitions = partition_by_cost(group_sizes, world_size)
            loads = [sum(group_sizes[index] for index in partition) for partition in partitions]
            assert sorted(sum(partitions, [])) == list(range(len(groups))) and sum(loads) == batch_size
            assert len(loads) == world_size and max(loads) - min(loads) <= max(group_sizes)


def test_an_adapter_from_stock_peft_loads_but_its_vision_layers_cannot_be_trained(cli, recipe, untrained, model):
    from peft import LoraConfig, get_peft_model

    for name, targets in (("language", r".*language_model.*q_proj"), ("everywhere", ["q_proj"])):
        base = transformers.AutoModelForImageTextToText.from_pretrained(model("llava"))
        get_peft_model(base, LoraConfig(r=2, target_modules=targets, init_lora_weights=False)).save_pretrained(name)
    cli("test", "--config", untrained, "--out", "plain")
    cli("test", "--config", untrained, "--out", "adapted", "--model.adapter", "language")
    assert read_lines(Path("plain/predictions/custom.jsonl")) != read_lines(Path("adapted/predictions/custom.jsonl"))
    with pytest.raises(InputError, match="LoRA outside the language model"):
        cli("fit", "--config", recipe, "--model.adapter", "everywhere")
