"""setup.cfg declares every package that the source imports."""

import ast
import configparser
import sys
from importlib.metadata import packages_distributions
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[1]
SOURCE_DIRECTORIES = ["detinfuse", "callbacks", "datamodules", "lightning_modules"]


def read_declared_distributions():
    """Return the names in `install_requires` and in each extra except `dev`."""
    parser = configparser.ConfigParser()
    parser.read(ROOT / "setup.cfg")
    extras = [value for name, value in parser["options.extras_require"].items() if name != "dev"]
    lines = "\n".join([parser["options"]["install_requires"], *extras]).splitlines()
    return {canonicalize_name(Requirement(line).name) for line in lines if line}


def iter_imported_modules(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.level == 0:
            yield node.module.partition(".")[0]


def test_every_imported_package_is_declared():
    declared = read_declared_distributions()
    distributions = packages_distributions()
    undeclared = {}
    for directory in SOURCE_DIRECTORIES:
        for path in (ROOT / directory).rglob("*.py"):
            for module in set(iter_imported_modules(path)) - sys.stdlib_module_names - {"detinfuse"}:
                if declared.isdisjoint(map(canonicalize_name, distributions.get(module, [module]))):
                    undeclared[module] = str(path.relative_to(ROOT))
    assert undeclared == {}
