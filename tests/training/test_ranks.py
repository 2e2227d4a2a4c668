"""Several ranks, and kills: the result always equals that of one uninterrupted process."""

import json
import os
import random
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import pytest
from environment import build_command, find_free_port
from scenes import read_lines, write_boxes, write_lines, write_table
from training_helpers import assert_same_weights

from detinfuse.runs.directory import RunDirectory
from detinfuse.utils.cache import get_store_directory, iter_file_stats

pytestmark = pytest.mark.slow


def build_torchrun_command(*arguments):
    address = ["--master-addr=127.0.0.1", f"--master-port={find_free_port()}"]
    return [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", *address, *map(str, arguments)]


def read_outputs(output_directory):
    directory = Path(output_directory)
    return {path.name: path.read_text() for path in (directory / "scores.json", *directory.glob("predictions/*"))}


def test_two_ranks_answer_and_detect_each_question_once(cli, process, untrained, table, detected):
    single_question = write_lines(table.with_name("one.jsonl"), read_lines(table)[:1])
    flags = ["--config", untrained, "--benchmark", f"custom={table}", "--benchmark", f"custom:one={single_question}"]
    process("test", *flags, "--out", "two", "--trainer.devices", 2)
    assert detected() == [f"{index}.png" for index in range(5)]
    cli("test", *flags, "--out", "one")
    assert read_outputs("two") == read_outputs("one") and len(read_lines(Path("two/predictions/custom.jsonl"))) == 14
    # One rank has nothing to do.
    process("test", *flags[:2], *flags[4:], "--out", "idle", "--trainer.devices", 2)
    assert read_outputs("idle")["one.jsonl"] == read_outputs("one")["one.jsonl"]


COUNTING = """
import os, time
from colour_detector import ColourDetector
from detinfuse.data import images
from detinfuse.detection.cached_detector import CachedDetector
from detinfuse.models.builder import ModelBuilder

def add_logging(name, function, delay_seconds=0):
    def log_event(event):
        print(os.environ["RANK"], name, event, file=open("work.log", "a"), flush=True)

    def run_logged(*arguments):
        log_event("start")
        time.sleep(delay_seconds)
        result = function(*arguments)
        log_event("end")
        return result

    return run_logged

# Both ranks start to hash at the same time.
open(f"ready{os.environ['RANK']}", "w")
while not (os.path.exists("ready0") and os.path.exists("ready1")):
    time.sleep(0.01)
images.inspect_image = add_logging("hash", images.inspect_image, 0.05)
CachedDetector._find_missing_requests = add_logging("lookup", CachedDetector._find_missing_requests)
ModelBuilder.build_model = add_logging("load", ModelBuilder.build_model, 1)
"""


def test_ranks_share_the_setup_and_the_cache_limit_and_load_serially_under_fsdp(recipe, tmp_path):
    Path("counting.py").write_text(COUNTING)
    flags = [
        "--train",
        write_table(tmp_path / "many", 100),
        "--detection.objects.class_path",
        "counting.ColourDetector",
    ]
    flags += [
        "--training.batch_size",
        999,
        "--feature_store_gb",
        1e-4,
        "--trainer.devices",
        2,
        "--trainer.strategy",
        "fsdp",
    ]
    subprocess.run(
        build_torchrun_command(*build_command("fit", "--config", recipe, *flags)[1:]), check=True, timeout=300
    )
    log = Path("work.log").read_text().splitlines()
    assert [log.count(f"{rank} lookup start") for rank in "01"] == [50, 50]
    assert 100 <= sum(log.count(f"{rank} hash start") for rank in "01") < 160
    assert [line for line in log if "load" in line] == ["0 load start", "0 load end", "1 load start", "1 load end"]
    assert 5e4 < sum(size for _, size, _ in iter_file_stats(get_store_directory() / "features")) < 1.05e5


def test_two_ranks_share_the_test_of_a_detector(process, untrained, tmp_path, detected):
    Path("ranked.py").write_text(
        "import os\nfrom colour_detector import ColourDetector\n\nclass Ranked(ColourDetector):\n"
        "    def load(self, device): open('loaded' + os.environ['LOCAL_RANK'], 'w')\n"
    )
    flags = [
        "--benchmark",
        f"boxes={write_boxes(tmp_path / 'boxes')}",
        "--detection.objects.class_path",
        "ranked.Ranked",
    ]
    process("test", "--config", untrained, *flags, "--trainer.devices", 2, "--out", "out")
    assert len(detected()) == 8 and len(list(Path().glob("loaded*"))) == 2
    assert RunDirectory("out").results()["boxes"]["score"] == 100


def _run_on_two_nodes(arguments, variables):
    nodes = [
        subprocess.Popen(build_command(*arguments, "--trainer.num_nodes", 2), env=os.environ | variables(rank))
        for rank in "01"
    ]
    assert [node.wait(300) for node in nodes] == [0, 0]


@pytest.mark.parametrize("launch", ["nodes", "slurm", "torchrun", "fsdp"])
def test_every_launch_reaches_the_weights_of_one_process(cli, process, recipe, table, launch):
    # With 13 in a batch, the epoch's last step has one conversation, and so an idle rank.
    flags = [
        "--config",
        recipe,
        "--training.batch_size",
        13,
        "--training.epochs",
        2,
        "--training.micro_batch_tokens",
        200,
    ]
    flags += (
        ["--training.gradient_checkpointing", "true"]
        if launch == "fsdp"
        else ["--training.validation", f"[custom={table}]"]
    )
    arguments = ["fit", *flags, "--out", "many"]
    address = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": find_free_port()}
    if launch == "nodes":
        _run_on_two_nodes(arguments, lambda rank: address | {"NODE_RANK": rank})
    elif launch == "slurm":
        job = {
            "SLURM_NTASKS": "2",
            "SLURM_NTASKS_PER_NODE": "1",
            "SLURM_LOCALID": "0",
            "SLURM_JOB_NAME": "fit",
            "SLURM_JOB_ID": "1",
        }
        _run_on_two_nodes(arguments, lambda rank: address | job | {"SLURM_PROCID": rank, "SLURM_NODEID": rank})
    elif launch == "torchrun":
        subprocess.run(
            build_torchrun_command(*build_command(*arguments, "--trainer.devices", 2)[1:]), check=True, timeout=300
        )
    else:
        process(*arguments, "--trainer.devices", 2, "--trainer.strategy", "fsdp")
    cli("fit", *flags, "--out", "one")
    assert_same_weights("one", "many", tolerance=1e-2)
    if launch == "fsdp":
        # Its checkpoint loads in one process, which makes the adapter again.
        RunDirectory("many").update_part("fit", finished=False)
        Path("many/adapter/adapter_model.safetensors").unlink()
        cli(*arguments)
        assert_same_weights("one", "many", tolerance=1e-2)


FIT_THEN_TEST = """
import json, sys, time
import torch.distributed
import detinfuse
from detinfuse.training import vlm_training

save_adapter = vlm_training.save_adapter
vlm_training.save_adapter = lambda *arguments: (time.sleep(3), save_adapter(*arguments))
run = detinfuse.fit("tiny.yaml", settings=json.loads(sys.argv[1]))
question_count = detinfuse.test(run=run).results()["custom"]["n"]
with open("ranks.log", "a") as log:
    print(torch.distributed.get_rank(), torch.distributed.get_world_size(), question_count, file=log)
torch.distributed.barrier()
"""


@pytest.mark.parametrize("launcher", ["torchrun_in_slurm", "rank_set_per_node"])
def test_a_script_fits_and_then_tests_on_every_rank(cli, recipe, launcher):
    Path("script.py").write_text(FIT_THEN_TEST)
    if launcher == "torchrun_in_slurm":
        arguments = build_torchrun_command("script.py", "{}")
        variables = {"SLURM_NTASKS": "1", "SLURM_PROCID": "0", "SLURM_LOCALID": "0", "SLURM_NODEID": "0"}
    else:
        arguments = [sys.executable, "script.py", '{"trainer.devices": 2}']
        variables = {"RANK": "0", "WORLD_SIZE": "1"}
    subprocess.run(arguments, env=os.environ | variables, check=True, timeout=600)
    assert sorted(Path("ranks.log").read_text().splitlines()) == ["0 2 14", "1 2 14"]
    [run] = Path("runs").iterdir()
    cli("fit", "--config", recipe, "--out", "one")
    assert_same_weights("one", run, tolerance=1e-2)


SLOW_RANK = """
import datetime, os, time
import torch.distributed
from colour_detector import ColourDetector
from detinfuse.models.builder import ModelBuilder
from detinfuse.training import vlm_training
from detinfuse.cli import main

def add_delay(owner, name, rank):
    function = getattr(owner, name)

    def run_delayed(*arguments):
        if os.environ["RANK"] == rank:
            time.sleep(int(os.environ["DELAY_SECONDS"]))
        return function(*arguments)

    setattr(owner, name, run_delayed)

def init_when_both_are_ready(*arguments, init=torch.distributed.init_process_group, **options):
    assert options["timeout"] < datetime.timedelta(seconds=int(os.environ["DELAY_SECONDS"]))
    open("ready" + os.environ["RANK"], "w").close()
    while not (os.path.exists("ready0") and os.path.exists("ready1")):
        time.sleep(0.01)
    init(*arguments, **options)

torch.distributed.init_process_group = init_when_both_are_ready
os.environ["DETINFUSE_CACHE"] += {"0": "", "1": "-empty"}[os.environ["RANK"]]
add_delay(ColourDetector, "load", rank="1")
add_delay(ModelBuilder, "build_model", rank="1")
add_delay(vlm_training, "save_adapter", rank="0")
main()
"""


def test_an_empty_cache_a_slow_download_and_a_slow_save_do_not_time_out(cli, recipe, detected):
    cli("fit", "--config", recipe, "--out", "one")
    assert len(detected()) == 5
    Path("slow_rank.py").write_text(SLOW_RANK)
    flags = ["--config", recipe, "--out", "two", "--trainer.strategy", "fsdp", "--trainer.timeout_seconds", 8]
    arguments = build_torchrun_command("slow_rank.py", "fit", *flags)
    subprocess.run(arguments, env=os.environ | {"DELAY_SECONDS": "10"}, check=True, timeout=600)
    assert len(detected()) == 5
    assert_same_weights("one", "two", tolerance=1e-2)


def test_both_stages_of_rbi_share_their_work_between_two_ranks(cli, process, rbi):
    Path("counting.py").write_text(
        "import lightning\n\nclass WorkMonitor(lightning.Callback):\n"
        "    def on_train_batch_start(self, trainer, module, batch, batch_idx):\n"
        "        print(len(batch.prompts), file=open(f'rank{trainer.global_rank}.log', 'a'))\n"
    )
    callback_flags = ["--trainer.callbacks", "[{class_path: counting.WorkMonitor}]", "--training.max_branches", 1]
    process("fit", "--config", rbi, *callback_flags, "--out", "two", "--trainer.devices", 2)
    work = [[int(line) for line in Path(f"rank{rank}.log").read_text().split()] for rank in "01"]
    # Five captions in batches of two, and then fourteen questions in batches of four.
    assert [sorted(step) for step in zip(*work, strict=True)] == [[1, 1], [1, 1], [0, 1], *[[2, 2]] * 3, [1, 1]]
    cli("fit", "--config", rbi, *callback_flags, "--out", "one")
    assert_same_weights("one", "two", tolerance=1e-2)


def test_one_failed_rank_stops_the_job_with_its_cause(process, recipe):
    Path("failing.py").write_text(
        "import os\nfrom colour_detector import ColourDetector\n\n"
        "class Failing(ColourDetector):\n    def load(self, device):\n"
        "        if os.environ['LOCAL_RANK'] == '1':\n            raise OSError('the weights are gone')\n"
    )
    flags = ["--detection.objects.class_path", "failing.Failing", "--trainer.devices", 2]
    assert "Error: the weights are gone" in process("fit", "--config", recipe, *flags, fails=True).stderr


def _kill_at_a_random_moment(arguments, has_started, rng):
    """Kill the job and its ranks soon after `has_started()`. Return whether the job was still running."""
    job = subprocess.Popen(build_command(*arguments), start_new_session=True, stdout=subprocess.DEVNULL)
    while job.poll() is None and not has_started():
        time.sleep(0.01)
    time.sleep(rng.uniform(0, 0.4))
    with suppress(ProcessLookupError):
        os.killpg(job.pid, signal.SIGKILL)
    return job.wait() == -signal.SIGKILL


@pytest.mark.parametrize("name", ["fit", "test"])
def test_kills_change_nothing(cli, recipe, untrained, tmp_path, request, name):
    """`--kills 20` runs the long version. Every second killed job has two ranks."""
    kills = request.config.getoption("--kills")
    rng = random.Random(0)
    table = write_table(tmp_path / "many", 120 + 40 * kills)
    if name == "fit":
        arguments = [
            "fit",
            "--config",
            recipe,
            "--train",
            table,
            "--training.checkpoint_steps",
            2,
            "--training.lora_lr",
            1e-3,
        ]
    else:
        arguments = ["test", "--config", untrained, "--benchmark", f"custom={table}", "--testing.max_new_tokens", 20]
    progress_path = Path("killed/checkpoints/training.ckpt" if name == "fit" else "killed/predictions/custom.jsonl")
    for kill_index in range(kills):
        started = time.time()

        def has_started(first=kill_index == 0, started=started):
            # The first kill comes during the detection pass, or soon after.
            watched_path = Path("detector.log") if first else progress_path
            return watched_path.exists() and watched_path.stat().st_mtime > started

        assert _kill_at_a_random_moment(
            [*arguments, "--out", "killed", "--trainer.devices", 1 + kill_index % 2], has_started, rng
        )
    assert not any(part.get("finished") for part in json.loads(Path("killed/run.json").read_text())["parts"].values())
    cli(*arguments, "--out", "killed")
    cli(*arguments, "--out", "uninterrupted")
    if name == "fit":
        assert_same_weights("uninterrupted", "killed", tolerance=1e-3)
    else:
        assert read_outputs("killed") == read_outputs("uninterrupted")
