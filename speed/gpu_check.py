"""Run the GPU tests and benchmarks on an offline machine, in stages of under ten minutes, and save the results as JSON.

    python speed/gpu_check.py --wheels 3.12 [--have FREEZE.txt]    locally: download the dependencies into .wheels
    python speed/gpu_check.py [STAGE]... [--tiny] [--out FILE]     on the GPU machine, in a checkout with .wheels

The GPU machine needs PyTorch, and torchvision unless you add its wheel to .wheels. This script imports neither.
"""

import argparse
import importlib.metadata
import importlib.util
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[1]
WHEEL_DIRECTORY = ROOT / ".wheels"
STAGE_TIMEOUT_SECONDS = 570
# The packages that the stages import. The project's other dependencies are for file formats and detectors that the
# stages do not use.
REQUIRED_PACKAGES = """
    cachetools fastapi hypothesis ijson jinja2 jsonargparse docstring-parser typeshed-client lightning llguidance
    num2words omegaconf openai openpyxl peft pi-heif pillow platformdirs pluralizer psutil pydantic pytest rich
    tensorboard transformers uvicorn
""".split()
# The GPU machine's installed versions are used: these match its CUDA version, or torchvision requires them.
PREINSTALLED_PATTERN = re.compile(r"torch(vision)?|triton|nvidia-.*|cuda-.*|numpy")
# num2words requires this only for its command line, and it has no wheel.
UNUSED_PACKAGES = ("docopt",)
MAX_WHEEL_BYTES = 64 << 20
# A stage reports each measurement as one line of JSON with this prefix.
MEASUREMENT_PREFIX = '{"workload"'


def resolve_installed_versions() -> dict[str, str]:
    """Return the local versions of `REQUIRED_PACKAGES` and their transitive dependencies, except preinstalled ones."""
    from packaging.requirements import Requirement
    from packaging.utils import canonicalize_name

    pending = list(REQUIRED_PACKAGES)
    versions: dict[str, str] = {}
    while pending:
        name = canonicalize_name(pending.pop())
        if name in versions or name in UNUSED_PACKAGES or PREINSTALLED_PATTERN.fullmatch(name):
            continue
        versions[name] = importlib.metadata.version(name)
        for requirement in map(Requirement, importlib.metadata.requires(name) or []):
            if not requirement.marker or requirement.marker.evaluate({"extra": ""}):
                pending.append(requirement.name)
    return versions


def download_wheels(python_version: str, freeze_path: Path | None) -> None:
    """Download the locally installed versions, except those listed in the GPU machine's `pip freeze` output."""
    from packaging.utils import canonicalize_name

    remote_versions = {}
    if freeze_path:
        for line in freeze_path.read_text().split():
            name, _, version = line.partition("==")
            remote_versions[canonicalize_name(name)] = version
    versions = resolve_installed_versions()
    pins = [f"{name}=={version}" for name, version in versions.items() if remote_versions.get(name) != version]
    flags = ["--no-deps", "--only-binary", ":all:", "--python-version", python_version, "--dest", WHEEL_DIRECTORY]
    subprocess.run([sys.executable, "-m", "pip", "download", "-q", *flags, *pins], check=True)
    total_bytes = sum(wheel.stat().st_size for wheel in WHEEL_DIRECTORY.glob("*.whl"))
    print(f"{WHEEL_DIRECTORY}: {total_bytes / 2**20:.1f} MiB")
    if total_bytes > MAX_WHEEL_BYTES:
        sys.exit(f"The wheels exceed {MAX_WHEEL_BYTES >> 20} MiB. Delete that directory, and pass --have to skip some")


def install_wheels(target_directory: str) -> None:
    wheels = sorted(WHEEL_DIRECTORY.glob("*.whl"))
    if wheels:
        flags = ["-q", "--no-index", "--no-deps", "--no-compile", "--target", target_directory]
        subprocess.run([sys.executable, "-m", "pip", "install", *flags, *wheels], check=True)


def build_stage_arguments(tiny: bool) -> dict[str, list[Any]]:
    """Return the Python interpreter's arguments for each stage."""
    # The other test files import packages that the GPU machine may lack.
    test_paths = [path for path in sorted(ROOT.glob("tests/**/test_*.py")) if "mark.gpu" in path.read_text()]
    pytest_arguments = ["-m", "pytest", "-q", "--tb=short", "--show-capture=log", "-m", "gpu", *test_paths]
    size_flags = ["--tiny"] if tiny else []
    return {
        "tests": [*pytest_arguments, "-k", "not compiled_blocks"],
        "compiled": [*pytest_arguments, "-k", "compiled_blocks"],
        "commands": [ROOT / "speed/gpu_commands.py", *size_flags],
        "images": [ROOT / "speed/gpu_image_passes.py", *size_flags],
        "race": [ROOT / "speed/gpu_benchmark.py", *size_flags],
        "vllm": [ROOT / "speed/gpu_benchmark.py", *size_flags, "vllm"],
    }


def run_stage(arguments: list[Any], environment: dict[str, str]) -> dict[str, Any]:
    start_time = time.perf_counter()
    # Unlike subprocess's timeout, the `timeout` program also terminates the stage's child processes.
    command = list(map(str, ["timeout", "-k", 5, STAGE_TIMEOUT_SECONDS, sys.executable, *arguments]))
    completed = subprocess.run(command, env=environment, cwd=ROOT, capture_output=True, text=True)
    output = completed.stdout[-12_000 if completed.returncode else -1500 :]
    if completed.returncode:
        output += completed.stderr[-6000:]
    return {
        "passed": completed.returncode == 0,
        "seconds": round(time.perf_counter() - start_time),
        "figures": [json.loads(line) for line in completed.stdout.splitlines() if line.startswith(MEASUREMENT_PREFIX)],
        "output": output,
    }


def describe_machine() -> str:
    """Return the PyTorch version, followed by the GPU's name or by "False" if there is no GPU."""
    script = "import torch; print(torch.__version__, torch.cuda.is_available() and torch.cuda.get_device_name())"
    return subprocess.check_output([sys.executable, "-c", script], text=True).strip()


def main() -> None:
    all_stages = list(build_stage_arguments(tiny=False))
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("stages", nargs="*", metavar="STAGE", help=f"{', '.join(all_stages)}; by default all")
    parser.add_argument("--tiny", action="store_true", help="check the steps with a tiny model on a CPU")
    parser.add_argument("--out", type=Path, default="gpu_results.json", help="results of other stages in it are kept")
    parser.add_argument("--wheels", metavar="PYTHON", help="download the wheels for this Python version, and exit")
    parser.add_argument("--have", type=Path, metavar="FILE", help="the GPU machine's `pip freeze`, to skip its wheels")
    arguments = parser.parse_args()
    if arguments.wheels:
        download_wheels(arguments.wheels, arguments.have)
        return
    unknown_stages = sorted(set(arguments.stages) - set(all_stages))
    if unknown_stages:
        parser.error(f"unknown stage {unknown_stages[0]!r}; choose from {', '.join(all_stages)}")
    machine = describe_machine()
    if machine.endswith("False") and not arguments.tiny:
        parser.error("PyTorch finds no CUDA device. Pass --tiny to check the steps on a CPU")
    stages = arguments.stages or all_stages
    if arguments.tiny or not importlib.util.find_spec("vllm"):
        stages = [stage for stage in stages if stage != "vllm"]

    stage_arguments = build_stage_arguments(arguments.tiny)
    results = json.loads(arguments.out.read_text()) if arguments.out.exists() else {}
    with tempfile.TemporaryDirectory() as package_directory:
        install_wheels(package_directory)
        python_path = os.pathsep.join([str(ROOT), package_directory])
        environment = os.environ | {"PYTHONPATH": python_path, "HF_HUB_OFFLINE": "1"}
        if arguments.tiny:
            environment["DETINFUSE_TEST_GPU"] = "cpu"
        for stage in stages:
            result = run_stage(stage_arguments[stage], environment)
            results[stage] = {"machine": machine, "tiny": arguments.tiny} | result
            arguments.out.write_text(json.dumps(results, indent=2) + "\n")
            print(f"{stage}: {'passed' if result['passed'] else 'FAILED'} in {result['seconds']} s", flush=True)
    if not all(results[stage]["passed"] for stage in stages):
        sys.exit(1)


if __name__ == "__main__":
    main()
