"""The layout holds, and what gets installed runs outside the checkout."""

import ast
import graphlib
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
# Each imports only later ones.
LEVELS = ["cli", "workflows", "model_card", "serving", "functional_modules", "selection", "eval", "graph"]
LEVELS += ["runtime", "convert", "corpus", "display", "kernels"]


def imports_under(node, typing):
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.Import):
            yield from (alias.name for alias in child.names)
        elif isinstance(child, ast.ImportFrom):
            package = "strata." if child.level else ""  # only a checkpoint's files import their siblings so
            yield from (f"{package}{child.module}.{alias.name}" for alias in child.names)
        elif typing or not (isinstance(child, ast.If) and ast.unparse(child.test) == "TYPE_CHECKING"):
            yield from imports_under(child, typing)


def imports(path, typing=True):
    """Those inside functions too, and with `typing` those that only a type checker reads."""
    return imports_under(ast.parse(path.read_text()), typing)


def shipped_files():
    in_folders = [
        path for level in LEVELS for path in (ROOT / level).rglob("*") if path.suffix in (".py", ".md", ".yaml")
    ]
    return {path.relative_to(ROOT) for path in [ROOT / "py.typed", *ROOT.glob("*.py"), *in_folders]}


def test_imports_point_one_way():
    assert {path.parent.name for path in ROOT.glob("[a-z]*/*.py")} - {"benchmarks", "tests"} == set(LEVELS)
    for rank, level in enumerate(LEVELS):
        for path in (ROOT / level).rglob("*.py"):
            used = {name.split(".")[1] for name in imports(path) if name.startswith("strata.")}
            is_script = path.is_relative_to(ROOT / "eval" / "metrics")  # which `evaluate` runs, as a user would
            assert not used & set(LEVELS[: 1 if is_script else rank]), path
            assert not any(name.startswith("strata.eval.metrics") for name in imports(path)), path


def test_the_package_has_no_circle_of_imports():
    paths = {
        ".".join(["strata", *path.with_suffix("").parts]).removesuffix(".__init__"): ROOT / path
        for path in shipped_files()
        if path.suffix == ".py"
    }
    used = {
        module: {name if name in paths else name.rpartition(".")[0] for name in imports(path, typing=False)}
        for module, path in paths.items()
    }
    assert "strata.eval.report" in used["strata.cli.printing"]  # which only a function imports
    graphlib.TopologicalSorter(used).prepare()  # its error names the circle


def test_checkpoint_code_needs_only_torch_and_transformers():
    names = [name for path in ROOT.glob("*_strata.py") for name in imports(path)]
    used = {name.split(".")[0] for name in names if not re.match(r"strata\.\w+_strata\.", name)}
    assert used - sys.stdlib_module_names == {
        "torch",
        "transformers",
        "huggingface_hub",
        "safetensors",
    }  # two come with it


def test_the_heavy_libraries_load_only_when_used():
    script = "import sys, strata.workflows.confirm, strata.workflows.modules; print(HEAVY & set(sys.modules))"
    script = script.replace("HEAVY", str({"datasets", "evaluate", "matplotlib", "numba", "sklearn.cluster"}))
    # From the checkout, where a folder of ours could also hide a library of the same name.
    assert subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True).stdout == "set()\n"


@pytest.mark.parametrize("route", ["wheel", "git"])
def test_an_installed_copy_runs_the_main_job(route, source, data, tmp_path):
    checkout, site = tmp_path / "strata-checkout", tmp_path / "site"
    shutil.copytree(ROOT, checkout, ignore=shutil.ignore_patterns(".*", "build", "*.egg-info", "*.safetensors"))
    if route == "wheel":  # by way of the sdist
        subprocess.run([sys.executable, "-m", "build", "--no-isolation", checkout], cwd=tmp_path, check=True)
        (target,) = (checkout / "dist").glob("*.whl")
    else:
        git = ["git", "-C", checkout, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        for step in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "test"]):
            subprocess.run([*git, *step], check=True)
        target = f"git+{checkout.as_uri()}"
    pip = [sys.executable, "-m", "pip", "install", "--no-index", "--no-deps", "--no-build-isolation", "--no-compile"]
    subprocess.run([*pip, "--target", site, target], cwd=tmp_path, check=True)
    shutil.rmtree(checkout)

    assert {path.name for path in site.iterdir() if path.suffix != ".dist-info"} == {"bin", "strata"}
    assert {p.relative_to(site / "strata") for p in (site / "strata").rglob("*") if p.is_file()} == shipped_files()
    with (site / "strata" / "errors_strata.py").open("a") as file:
        file.write("# the installed copy\n")
    result = subprocess.run(
        [site / "bin" / "strata", "localize", source, "--out", "out", "--data", data, "--margin", "2", "--json"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(site)},
        stdout=subprocess.PIPE,
        check=True,
    )
    assert json.loads(result.stdout)["verdict"]["passed"] is True
    assert (tmp_path / "out" / "errors_strata.py").read_text().endswith("# the installed copy\n")
    if route == "wheel":
        script = "import strata; print(strata.__file__, *(strata.eval.load(name).module_type for name in NAMES))"
        offline = {"HF_HUB_OFFLINE": "1", "HF_EVALUATE_OFFLINE": "1", "HF_HOME": str(tmp_path / "home")}
        printed = subprocess.check_output(
            [
                sys.executable,
                "-c",
                script.replace(
                    "NAMES", "('perplexity_ratio', 'retained_answers', 'token_perplexity', 'semantic_execution')"
                ),
            ],
            cwd=tmp_path,
            env=os.environ | offline | {"PYTHONPATH": str(site)},
            text=True,
        )
        assert printed == f"{site / 'strata' / '__init__.py'} comparison comparison metric metric\n"
