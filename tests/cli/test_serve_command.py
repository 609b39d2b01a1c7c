"""`strata serve` up to the moment at which it becomes the engine."""

import importlib
import json
import os
import shutil
import socket
import subprocess
import sys

import pytest
import torch
from safetensors.torch import save_file

from strata.serving.limits import TESTED_VLLM
from strata.workflows.options import ServeOptions
from strata.workflows.serve import Launch, on_loopback, prepare

from helpers.ports import reserved_port

LOOPBACK = {"VLLM_HOST_IP": "127.0.0.1", "VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1"}


@pytest.fixture
def port():
    with reserved_port() as reserved:
        yield reserved


@pytest.fixture
def launch(command, monkeypatch, port):
    """The output of `strata serve`, and what it would start: None after a refusal."""

    def call(*arguments):
        started = []

        def start(given):
            started.append(given)
            raise SystemExit(0)

        monkeypatch.setattr(Launch, "start", start)
        status, out, err = command("serve", "--port", port, *arguments)
        assert status == (0 if started else 2), err
        return " ".join((out + err).split()), next(iter(started), None)

    return call


@pytest.fixture
def site(tmp_path, monkeypatch):
    """A folder with a stand-in for vLLM, whose server prints how it was started and exits with 7."""
    (server := tmp_path / "site/vllm/entrypoints/launchers/api_server").mkdir(parents=True)
    (tmp_path / "site/vllm/__init__.py").write_text(f"__version__ = '{TESTED_VLLM}.0'")
    (server / "entry.py").write_text(
        "import json, os, sys; print(json.dumps([os.getpid(), sys.argv[1:], os.environ['VLLM_HOST_IP']])); sys.exit(7)"
    )
    monkeypatch.syspath_prepend(tmp_path / "site")
    for name in [*LOOPBACK, "GLOO_SOCKET_IFNAME"]:
        monkeypatch.delenv(name, raising=False)
    yield tmp_path / "site"
    sys.modules.pop("vllm", None)


def hide(monkeypatch, *names):
    for name in names:
        monkeypatch.setitem(sys.modules, name, None)


def changed(folder, to, **fields):
    shutil.copytree(folder, to)
    (to / "config.json").write_text(json.dumps(json.loads((to / "config.json").read_text()) | fields))
    return to


def test_auto_takes_vllm_if_it_is_installed_and_else_transformers(launch, localized, site, monkeypatch, port):
    said, started = launch(localized)
    assert (started.engine, f"http://127.0.0.1:{port}/v1" in said) == ("vllm", True)
    assert started.environment.items() >= LOOPBACK.items()
    hide(monkeypatch, "vllm")
    started = launch(localized)[1]
    assert (started.engine, started.environment) == ("transformers", dict(os.environ))


def test_a_missing_engine_is_refused_with_its_extra(launch, localized, monkeypatch):
    hide(monkeypatch, "vllm", "uvicorn")
    assert 'pip install ".[vllm]"' in launch(localized, "--engine", "vllm")[0]
    said = launch(localized)[0]
    assert 'needs uvicorn. In Strata\'s checkout, run `pip install ".[serve]"`' in said
    assert 'pip install ".[vllm]"' in said


def test_further_arguments_reach_the_engine_as_they_were_given(launch, localized, site, port):
    further = ["-tp", "2", "--max-model-len=64", "--override-generation-config", '{"top_k": 1}', "--json"]
    started = launch(localized, *further[:2], "--host", "localhost", *further[2:], "--", "--help")[1]
    assert started.command[4:] == [
        "--model",
        str(localized),
        "--host",
        "localhost",
        "--port",
        str(port),
        *further,
        "--help",
    ]


def test_the_makers_package_is_started_as_vllm_serve(launch, localized, site):
    (site / "vllm-0.32.0.dist-info").mkdir()
    importlib.invalidate_caches()
    assert launch(localized)[1].command[3:6] == ["vllm.entrypoints.cli.main", "serve", str(localized)]


def test_the_engine_takes_over_the_process_and_gives_the_exit_status(localized, site, port):
    """So it also gets that process's signals."""
    started = prepare(ServeOptions(localized, port=port), ["--seed", "3"])
    started.environment["PYTHONPATH"] = str(site)
    # `preexec_fn` runs in a forked copy of this process, which has the libraries loaded already.
    with subprocess.Popen(["false"], preexec_fn=started.start, stdout=subprocess.PIPE) as process:
        pid, arguments, address = json.load(process.stdout)
    assert (process.returncode, pid, arguments[-2:], address) == (7, process.pid, ["--seed", "3"], "127.0.0.1")


def test_the_users_own_variables_stand():
    chosen = {"VLLM_NO_USAGE_STATS": "0", "GLOO_SOCKET_IFNAME": "mine"}
    assert on_loopback(chosen | {"VLLM_HOST_IP": ""}) == LOOPBACK | chosen
    assert on_loopback({"VLLM_HOST_IP": "127.0.0.2"}) == LOOPBACK | {"VLLM_HOST_IP": "127.0.0.2"}
    assert on_loopback({})["GLOO_SOCKET_IFNAME"] in dict(socket.if_nameindex()).values()


def test_what_the_plugin_refuses_is_refused_before_vllm_starts(launch, localized, site, tmp_path):
    folder = changed(localized, tmp_path / "sparse", sparse_v_threshold=1e-4)
    said, started = launch(folder, "--engine", "vllm")
    assert (started, "sparse V" in said, "--engine transformers" in said) == (None, True, True)
    assert launch(folder, "--engine", "transformers")[1].engine == "transformers"


def test_a_low_bit_folder_goes_to_vllm(launch, localized, site, tmp_path):
    assert launch(changed(localized, tmp_path / "low-bit", key_bits=8))[1].engine == "vllm"


def test_an_untested_vllm_is_refused_before_it_starts(launch, localized, site):
    (site / "vllm/__init__.py").write_text("__version__ = '0.1.0'")
    said, started = launch(localized, "--engine", "vllm")
    assert (started, "does not support vLLM 0.1.0" in said) == (None, True)


@pytest.mark.parametrize(
    ("fields", "package", "cause"),
    [
        ({"sparse_v_threshold": 1e-4}, None, "cannot reproduce sparse V"),
        ({}, "__version__ = '0.1.0'", "does not support vLLM 0.1.0"),
        ({}, "raise OSError('libcudart.so is missing')", "importing it fails (OSError: libcudart.so is missing)"),
    ],
)
def test_auto_takes_transformers_where_vllm_cannot_serve_and_says_why(
    launch, localized, site, tmp_path, monkeypatch, fields, package, cause
):
    if package:
        (site / "vllm/__init__.py").write_text(package)
    folder = changed(localized, tmp_path / "model", **fields)
    said, started = launch(folder, "--device", "cpu")
    assert (started.engine, started.environment, cause in said) == ("transformers", dict(os.environ), True)
    hide(monkeypatch, "uvicorn")
    said, started = launch(folder)
    assert (started, cause in said, 'pip install ".[serve]"' in said) == (None, True, True)
    assert "--engine transformers" not in said


def test_auto_takes_transformers_if_vllm_dies_in_its_trial(launch, localized, site, monkeypatch):
    (site / "vllm/engine").mkdir()
    (site / "vllm/platforms.py").write_text("import os; os._exit(9)")
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")])))
    said, started = launch(localized)
    assert (started.engine, "vLLM ended with status 9" in said) == ("transformers", True)


def test_auto_takes_transformers_for_a_checkpoint_with_scales_for_its_cache(launch, localized, site, tmp_path):
    folder = changed(localized, tmp_path / "model")
    save_file({"model.layers.0.self_attn.k_scale": torch.ones(())}, folder / "model.safetensors")
    said, started = launch(folder)
    assert (started.engine, "scales for an FP8 cache" in said) == ("transformers", True)


def test_a_flag_of_vllms_is_refused_with_the_reason_that_vllm_is_not_taken(launch, localized, site, tmp_path):
    said, started = launch(changed(localized, tmp_path / "sparse", sparse_v_threshold=1e-4), "--enforce-eager")
    assert (started, "sparse V" in said) == (None, True)
    assert "does not take --enforce-eager. Leave that out" in said


def test_an_engine_that_could_not_serve_the_model_is_not_recommended(launch, localized, tmp_path, monkeypatch):
    hide(monkeypatch, "vllm", "uvicorn")
    said = launch(changed(localized, tmp_path / "sparse", sparse_v_threshold=1e-4))[0]
    assert ('".[serve]"' in said, '".[vllm]"' in said) == (True, False)


@pytest.mark.parametrize(
    "flags", ["--continuous-batching", "--cb-block-size=16", "--compile", "--attn-implementation flash_attention_2"]
)
def test_what_transformers_cannot_do_with_a_plan_is_refused_by_name(launch, localized, flags):
    said, started = launch(localized, "--engine", "transformers", *flags.split())
    assert (started, f"with {flags.split()[0].split('=')[0]}:" in said) == (None, True)
    assert launch(localized, "--engine=transformers", "--no-compile", "--attn-implementation=sdpa")[1]


def test_a_model_or_a_port_that_cannot_be_served_is_refused(launch, localized, source, site, tmp_path, port):
    bare = shutil.copytree(localized, tmp_path / "bare", ignore=shutil.ignore_patterns("tokenizer*"))
    assert "is a stock model, which any engine serves by itself. Run `strata shrink`" in launch(source)[0]
    assert "has no tokenizer" in launch(bare)[0]
    assert "Name the model first" in launch("--max-model-len", 64, localized)[0]
    with socket.create_server(("127.0.0.1", port)):
        assert "Choose another --host or --port" in launch(localized)[0]


def test_a_tokenizer_that_cannot_chat_or_stream_gets_notes(launch, localized, imported):
    assert not launch(localized, "--engine", "transformers")[1].notes
    said = launch(imported, "--engine", "transformers")[0]
    assert ("cannot stream" in said, "no chat template" in said) == (True, True)
