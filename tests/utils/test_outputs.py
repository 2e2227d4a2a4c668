"""Output files: overwrite protection, permissions, path redaction in exports, and errors on a full disk."""

import json
import os
import resource
import signal
import stat
import subprocess
import time
from functools import partial
from pathlib import Path

import official_layouts
import pytest
from environment import build_command
from scenes import write_boxes, write_lines, write_table
from study_helpers import write_study

from detinfuse.utils import InputError
from detinfuse.utils.files import create_directory_atomically, write_atomically
from detinfuse.utils.outputs import write_output


@pytest.mark.parametrize(
    ("file_name", "arguments"),
    [
        *((name, "study --config study.yaml --out .") for name in ("table.csv", "intervals.md", "study.json")),
        ("images.json", "prepare data/questions.jsonl --list_images ."),
        ("train.csv", "prepare --boxes boxes/boxes.json --out ."),
        ("index.html", "report tested --out index.html"),
        ("threshold.yaml", "calibrate --config untrained.yaml --train boxes/boxes.json"),
        ("1.boxes.jpg", "detect data/images/1.png --config untrained.yaml --draw ."),
        ("mm_vet.json", "score mm_vet=vet --predictions answers.json --submission ."),
    ],
)
def test_a_command_overwrites_only_its_unedited_output(cli, untrained, file_name, arguments):
    write_study(untrained, arms={"only": {}})
    write_boxes(Path("boxes"), 40)
    official_layouts.mm_vet(Path("vet"))
    write_lines(Path("answers.json"), [{"v1_0": "zero", "v1_1": "one"}])
    if "report" in arguments:
        cli("test", "--config", untrained, "--out", "tested")

    def assert_refused(content):
        Path(file_name).write_bytes(content)
        with pytest.raises(InputError, match=f"Refusing to overwrite .*{file_name}"):
            cli(*arguments.split())
        assert Path(file_name).read_bytes() == content

    assert_refused(b"mine")
    if file_name in ("table.csv", "intervals.md", "study.json"):
        assert not Path("arms").exists()
        return
    Path(file_name).unlink()
    for _ in range(2):
        cli(*arguments.split())
    assert_refused(Path(file_name).read_bytes() + b"# edited")


def get_mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.mark.parametrize("mode", [0o600, 0o664, 0o400])
def test_a_rewritten_output_keeps_its_mode(mode):
    path = Path("answers.csv")
    write_output(path, "first")
    path.chmod(mode)
    os.utime(path, (0, 0))
    write_output(path, "second")
    assert (path.read_text(), get_mode(path)) == ("second", mode)
    assert path.stat().st_mtime > 0


def test_new_content_is_private_while_a_private_file_is_rewritten():
    path = Path("scores.json")
    path.touch(0o600)
    with write_atomically(path) as temporary_path:
        temporary_path.write_text("private")
        assert get_mode(temporary_path) == 0o600


def test_a_new_file_gets_the_default_mode():
    Path("reference").touch()
    write_output(Path("answers.csv"), "first")
    assert get_mode(Path("answers.csv")) == get_mode(Path("reference"))


def test_an_empty_output_directory_keeps_its_mode():
    path = Path("exported")
    path.mkdir(0o700)
    with create_directory_atomically(path) as temporary_directory:
        (temporary_directory / "weights").touch()
    assert (get_mode(path), (path / "weights").exists()) == (0o700, True)


def test_a_symbolic_link_to_an_output_stays_a_link():
    write_output(Path("answers.csv"), "first")
    Path("latest.csv").symlink_to("answers.csv")
    write_output(Path("latest.csv"), "second")
    assert Path("latest.csv").is_symlink()
    assert Path("answers.csv").read_text() == "second"


def test_a_run_overwrites_no_file_of_the_user(cli, recipe):
    Path("descriptors.yaml").write_text("mine")
    with pytest.raises(InputError, match=r"would overwrite \(descriptors.yaml\)"):
        cli("fit", "--config", recipe, "--out", ".")
    cli("fit", "--config", recipe, "--out", "run")
    write_lines(Path("run/predictions/custom.jsonl"), ["mine"])
    with pytest.raises(InputError, match=r"would overwrite \(predictions/custom.jsonl\)"):
        cli("test", "--run", "run", "--out", "run")


@pytest.mark.parametrize("export_flags", [[], ["--merged"]])
def test_an_export_holds_no_path_of_the_users_data(cli, recipe, table, tmp_path, monkeypatch, export_flags):
    files = {"images": cli("prepare", table, "--list_images", "labels").strip(), "results": "labels/results.json"}
    write_lines(Path(files["results"]), [[]])
    detector = json.dumps({"class_path": "detinfuse.detection.CocoResults", "init_args": files})
    cli("fit", "--config", recipe, "--detection.objects", detector, "--ov_coco.image_root", "data", "--out", "run")
    cli("test", "--run", "run")
    cli("export", "--run", "run", "--out", "exported", *export_flags)
    private_path = str(tmp_path.parent).encode()
    assert [path.name for path in Path("exported").rglob("*.*") if private_path in path.read_bytes()] == []
    ask_arguments = ["ask", table.parent / "images/1.png", "Why?", "--json", "--run"]
    assert cli(*ask_arguments, "exported") == cli(*ask_arguments, "run")
    monkeypatch.setenv("DETINFUSE_CACHE", "another user's")
    with pytest.raises(InputError, match="--detection.objects.init_args.results PATH, for results.json"):
        cli(*ask_arguments, "exported")


# TensorBoard's writer thread fails too. `main` suppresses that error, which the next test checks.
@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
@pytest.mark.parametrize(("name", "flags", "max_file_bytes"), [("export", ["--merged"], 100_000), ("test", [], 8000)])
def test_a_full_disk_is_reported_without_a_traceback(cli, capsys, recipe, name, flags, max_file_bytes):
    cli("fit", "--config", recipe, "--out", "run")
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_bytes, hard_limit))
    try:
        with pytest.raises(InputError, match="File too large. Free some disk space"):
            cli(name, "--run", "run", *flags, "--out", "out")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (soft_limit, hard_limit))
    assert "Traceback" not in capsys.readouterr().err
    assert not list(Path().rglob("*.partial"))


def test_a_full_disk_prints_no_traceback_from_another_thread(process, recipe):
    set_limit = partial(resource.setrlimit, resource.RLIMIT_FSIZE, (8000, 8000))
    stderr = process("fit", "--config", recipe, "--out", "out", fails=True, preexec_fn=set_limit).stderr
    assert "File too large. Free some disk space" in stderr and "Traceback" not in stderr
    assert not list(Path().rglob("*.partial"))


@pytest.mark.slow
def test_sigint_prints_how_to_resume(recipe, tmp_path):
    flags = ["--train", write_table(tmp_path / "many", 200), "--training.checkpoint_steps", 1, "--out", "run"]
    fit_process = subprocess.Popen(
        build_command("fit", "--config", recipe, *flags),
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    while fit_process.poll() is None and not Path("run/checkpoints/training.ckpt").exists():
        time.sleep(0.01)
    fit_process.send_signal(signal.SIGINT)
    _, stderr = fit_process.communicate()
    assert stderr.endswith("Stopped. Run the same command to resume.\n")
    assert fit_process.returncode != 0
