"""Loading of the shipped recipes and of users' configs, and the errors that are reported before a model loads."""

import dataclasses
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st
from scenes import draw_scene, make_conversation, write_lines

from detinfuse import load_config
from detinfuse.cli import COMMANDS
from detinfuse.cli.arguments import TOP_LEVEL_SETTINGS
from detinfuse.config import memory_check
from detinfuse.config.recipes import RECIPE_DIRECTORY
from detinfuse.config.schema import Config
from detinfuse.config.sources import make_override, read_config_sources, to_yaml
from detinfuse.datamodules.conversation_dataset import ConversationDataset
from detinfuse.inference.config_loader import resolve_config
from detinfuse.models.pinning import pin_config
from detinfuse.utils import InputError


@pytest.mark.parametrize(
    "path",
    sorted([*RECIPE_DIRECTORY.glob("*.yaml"), *RECIPE_DIRECTORY.glob("detectors/*.yaml")]),
    ids=lambda path: path.name,
)
def test_every_recipe_resolves_and_round_trips_through_yaml(cli, path):
    printed = cli("fit", "--config", path.name, "--data_root", "/elsewhere", "--print_config")
    Path("printed.yaml").write_text(printed)
    assert cli("test", "--config", "printed.yaml", "--print_config") == printed
    for unresolved_text in ("${", " data/", "=data/"):
        assert unresolved_text not in printed


@pytest.mark.parametrize("path", sorted(RECIPE_DIRECTORY.glob("studies/*.yaml")), ids=lambda path: path.name)
def test_every_study_resolves(cli, path):
    configs = list(yaml.safe_load_all(cli("study", "--config", path.name, "--print_config")))
    assert len(configs) >= len(yaml.safe_load(path.read_text())["arms"]) >= 2


def test_ftbi_has_the_settings_of_the_paper(cli):
    values = yaml.safe_load(cli("fit", "--config", "ftbi_13b", "--print_config"))
    plain_lora = {"use_dora": False, "use_rslora": False, "target_modules": None}
    assert values["model"]["lora"] == {"rank": 128, "alpha": 256, "dropout": 0.05} | plain_lora
    expected_training = {"epochs": 1, "batch_size": 128, "lora_lr": 2e-4, "warmup": 0.03, "weight_decay": 0}
    assert {name: values["training"][name] for name in expected_training} == expected_training
    assert len(values["testing"]["benchmarks"]) == 9
    assert values["testing"]["textvqa_ocr_line"]
    assert values["testing"]["seed_video"]


@pytest.mark.parametrize("name", COMMANDS)
def test_every_command_has_help(cli, capsys, name):
    with pytest.raises(SystemExit, match="0"):
        cli(name, "--help")
    assert f"usage: detinfuse {name}" in capsys.readouterr().out


def test_the_parser_lists_every_top_level_setting():
    assert list(vars(Config())) == TOP_LEVEL_SETTINGS


@pytest.mark.parametrize("data", [[], ["configured.jsonl"]])
def test_train_keeps_the_configured_image_root(cli, recipe, table, data):
    moved_table = table.rename("moved.jsonl")
    training = {"data": data, "image_root": str(table.parent)}
    Path("mine.yaml").write_text(yaml.safe_dump({"base": str(recipe), "training": training}))
    cli("fit", "--config", "mine.yaml", "--train", moved_table, "--trainer.max_steps", 1, "--out", "run")
    assert yaml.safe_load(Path("run/config.yaml").read_text())["training"]["image_root"] == str(table.parent)


def test_rbi_finds_caption_images_in_llavas_layout_and_next_to_the_file():
    for data_path, image_directory in (
        ("data/LLaVA-Pretrain/blip_laion_cc_sbu_558k.json", "images"),
        ("mine/a.json", ""),
    ):
        image_path = draw_scene(Path(data_path).parent / image_directory / "00001/1.png", 1).absolute()
        write_lines(Path(data_path), [[make_conversation("00001/1.png", "<image>\nSay", "A square")]])
        config = resolve_config([*read_config_sources("rbi_7b"), make_override("pretraining.data", [data_path])])
        dataset = ConversationDataset(config.pretraining, config.testing)
        assert [image_info.path for image_info in dataset.images] == [str(image_path)]


def test_a_study_on_the_users_data_is_not_scored_on_the_shipped_samples(cli, table, monkeypatch):
    monkeypatch.setattr("detinfuse.tools.studies.runner._run_trial", None)
    Path("study.yaml").write_text("recipe: smolvlm_ftbi.yaml\narms: {tuned: null}\n")
    with pytest.raises(InputError, match="only on the shipped samples.*--benchmark custom=PATH"):
        cli("study", "--config", "study.yaml", "--train", table)


def test_replacing_a_detector_resets_its_threshold(cli):
    def get_threshold(*flags):
        values = yaml.safe_load(cli("test", "--config", "smolvlm_tfi", "--print_config", *flags))
        return values["detection"]["objects"]["threshold"]

    detector_flags = ["--detection.objects.init_args.model", "another/detector"]
    assert get_threshold(*detector_flags) is None
    assert get_threshold("--detection.objects.threshold=0.2", *detector_flags) == 0.2


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (
            "base: smolvlm_ftbi.yaml\ntraining:\n  epoch: 3\n",
            "mine.yaml, line 3: unknown setting training.epoch. Did you mean epochs",
        ),
        ("seed: 1\nseed: 2\n", "line 2: seed is set twice"),
        ("seed: [\n", "line 2: not valid YAML"),
        ("seed: many\n", "line 1: seed: Input should be a valid integer"),
        ("data_root: ${nowhere}\n", "line 1: data_root"),
        (
            "base: tfi_7b\ndetection:\n  objects:\n    init_args: {modle: x}\n",
            "line 4: unknown setting detection.objects.init_args.modle",
        ),
        (
            "base: [rbi_7b, owl_vit]\ndetection.feeding: mlp\n",
            "line 2: detection.feeding mlp needs vectors, and detection.objects",
        ),
        ("base: tfi_7b\ndetection.feeding: mlp\n", "needs training or model.adapter"),
        (
            "base: ftbi_7b\ntrainer: {max_epochs: 3}\ntraining: {epochs: 2}\n",
            "line 2: trainer.max_epochs is 3, but training.epochs is 2",
        ),
        ("base: ftbi_7b\nmodel.endpoint.url: http://127.0.0.1:1/v1\n", "cannot have training"),
        ("base: rbi_7b\ntraining.rehearsal: 0.3\n", "line 2: training.rehearsal needs a model that answers"),
        ("base: dvdet\ntraining.rehearsal: 0.3\n", "line 2: training.rehearsal needs a model that answers"),
        ("a: &a [*a]\n", "over the limit of 20 levels"),
        ("base: ./other/../mine.yaml\n", "`base` files has a cycle"),
    ],
)
def test_an_invalid_config_reports_its_line(cli, content, message):
    Path("other").mkdir()
    Path("mine.yaml").write_text(content)
    with pytest.raises(InputError, match=message):
        cli("test", "--config", "mine.yaml")


@given(st.text("${}\\:a?. ", min_size=1, max_size=10))
def test_a_value_from_the_command_line_is_never_interpolated(text):
    expected = [f"a{text}"]
    config = resolve_config([make_override("testing.benchmarks", expected)])
    assert config.testing.benchmarks == expected
    Path("saved.yaml").write_text(to_yaml(config))
    assert resolve_config(read_config_sources("saved.yaml")).testing.benchmarks == expected


def test_missing_data_and_insufficient_memory_are_reported_before_any_download(cli, monkeypatch):
    monkeypatch.setattr(memory_check, "get_total_memory_bytes", lambda device: 16e9)
    monkeypatch.setattr("detinfuse.backends.hub._download_files", None)
    with pytest.raises(InputError, match=r"(?s)prepare mix665k.*needs at least 34 GB.*smolvlm_ftbi.yaml"):
        cli("fit", "--config", "ftbi_7b.yaml", "--trainer.accelerator", "cpu", "--model.precision", "fp32")
    with pytest.raises(InputError, match=r"(?s)9 benchmarks are missing.*detinfuse prepare"):
        cli("test", "--config", "tfi_7b.yaml")


def test_invalid_input_exits_with_one_message_before_torch_is_imported(table):
    (table.parent / "images/3.png").write_text("not an image")
    script = (
        "import atexit, sys, detinfuse.cli as cli; atexit.register(lambda: print('torch' in sys.modules)); cli.main()"
    )
    for arguments, message in (
        (["tset"], "Did you mean test?"),
        (["test", "--benchmark", f"custom={table}"], "questions.jsonl, line 10: "),
        (["fit", "--config", "smolvlm_ftbi", "--train", table, "--epochs", "3"], "unrecognized arguments: --epochs"),
    ):
        result = subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True, text=True)
        assert (result.returncode, result.stdout) == (1, "False\n")
        assert message in result.stderr
        assert "Traceback" not in result.stderr


def test_lightning_validates_the_trainer_section(cli, untrained):
    with pytest.raises(InputError, match="(?s)trainer: .*devcies"):
        cli("test", "--config", untrained, "--trainer.devcies", 2)


def test_the_control_is_the_best_recipe_without_detections_and_arbiter():
    best = load_config("smolvlm_best")
    control = load_config("smolvlm_control")
    assert control.model == best.model
    assert control.training == best.training
    assert best.detection.texts is None
    assert best.arbiter and not control.arbiter
    assert not (control.detection.in_training or control.detection.in_testing)


def test_the_options_give_a_7b_recipe_the_settings_of_the_best_recipe():
    best = load_config("smolvlm_best")
    large = load_config(["ftbi_7b", "options/compact.yaml", "options/arbiter.yaml"])
    assert large.detection.format == best.detection.format == "compact"
    assert large.detection.maybe_above == best.detection.maybe_above
    assert large.detection.noise == best.detection.noise
    assert large.arbiter == best.arbiter


def test_pinning_leaves_the_loaded_config_unchanged(recipe):
    config = load_config(recipe)
    pinned_config = pin_config(config)
    assert pinned_config.model.revision
    assert pinned_config.detection.objects.threshold == 0.5
    assert config == load_config(recipe)


def iter_sections(section):
    yield section
    for value in vars(section).values():
        if dataclasses.is_dataclass(value):
            yield from iter_sections(value)


@pytest.mark.parametrize("recipe_name", ["smolvlm_best", "own_detector"])
def test_no_setting_of_a_loaded_config_can_be_assigned(recipe_name):
    for section in iter_sections(load_config(recipe_name)):
        for name, value in vars(section).items():
            with pytest.raises(dataclasses.FrozenInstanceError):
                setattr(section, name, value)
