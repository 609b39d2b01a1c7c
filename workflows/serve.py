"""`strata serve`: refuse what an engine cannot do, and then become that engine."""

import importlib.metadata
import inspect
import ipaddress
import os
import re
import socket
import sys
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from typing import NamedTuple, NoReturn

from transformers import PreTrainedTokenizerBase

from strata.configuration_strata import StrataConfig
from strata.convert.hub import HubError
from strata.convert.pretrained import Pretrained
from strata.convert.source import read_plain_config
from strata.errors_strata import StrataError
from strata.serving.limits import check_servable, check_tensor, check_vllm_version, without_other_engine
from strata.serving.trial import check_in_vllm
from strata.workflows.options import ServeOptions

_PACKAGES = {"vllm": ("vllm",), "transformers": ("fastapi", "openai", "uvicorn")}
_EXTRAS = {"vllm": "vllm", "transformers": "serve"}
_ATTENTION = ("eager", "sdpa", "flex_attention")


class Launch(NamedTuple):
    engine: str
    url: str
    model: str  # the name that clients ask for
    notes: list[str]
    command: list[str]
    environment: dict[str, str]

    def start(self) -> NoReturn:
        """In this very process, so that the engine gets the signals and gives the exit status."""
        os.execve(self.command[0], self.command, self.environment)


def _check_installed(engine: str) -> None:
    if missing := [name for name in _PACKAGES[engine] if find_spec(name) is None]:
        raise StrataError(
            f"Serving through {engine} needs {', '.join(missing)}. In Strata's checkout, run "
            f'`pip install ".[{_EXTRAS[engine]}]"`.'
        )


def _check_address(host: str, port: int) -> bool:
    """Whether it is a loopback address. An engine would find it taken only after loading the weights."""
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        with socket.socket(family) as trial:
            trial.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # as the servers do, for a quick restart
            trial.bind(address)
    except (OSError, UnicodeError) as error:
        raise StrataError(
            f"Cannot listen on {host!r}, port {port}: {error}. Choose another --host or --port."
        ) from error
    return ipaddress.ip_address(address[0]).is_loopback


def on_loopback(environment: Mapping[str, str]) -> dict[str, str]:
    """Without these, vLLM opens a socket to an outside address to learn its own, and sends usage statistics."""
    settings = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1"}
    address = environment.get("VLLM_HOST_IP") or "127.0.0.1"  # vLLM takes an empty one for none
    if address == "127.0.0.1":  # a user who names another wants the ranks to talk over its interface
        settings["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    return settings | dict(environment) | {"VLLM_HOST_IP": address}


def _vllm_version() -> str:
    try:
        return importlib.import_module("vllm").__version__
    except Exception as error:  # a build for another torch or another GPU fails in any way
        raise StrataError(
            f"vLLM is installed, but importing it fails ({type(error).__name__}: {error}). In Strata's checkout, run "
            '`pip install ".[vllm]"`.'
        ) from error


def _transformers_flags() -> set[str]:
    from transformers.cli.serve import Serve

    names = [name.replace("_", "-") for name in inspect.signature(Serve).parameters]
    return {"--help", "-h", *(f"--{prefix}{name}" for name in names for prefix in ("", "no-"))}


def _check_for_transformers(arguments: Sequence[str]) -> None:
    words = [word for argument in arguments for word in argument.split("=", 1)]
    for flag, value in zip(words, [*words[1:], None], strict=False):
        if flag == "--continuous-batching" or flag.startswith("--cb-"):
            cause = "its paged cache cannot hold global and local heads apart. Leave it out, or use --engine vllm"
        elif flag == "--compile":
            cause = "its static cache cannot hold global and local heads apart. Leave it out, or use --engine vllm"
        elif flag == "--attn-implementation" and value not in _ATTENTION:
            cause = f"Strata attends through {', '.join(_ATTENTION)} only. Name one of those"
        else:
            continue
        raise StrataError(f"`transformers serve` cannot run a Strata model with {flag}: {cause}.")
    flags = [argument.partition("=")[0] for argument in arguments if re.match("--?[a-zA-Z]", argument)]
    if flags and (unknown := sorted(set(flags) - _transformers_flags())):
        raise StrataError(f"`transformers serve` does not take {' or '.join(unknown)}. Leave that out.")


class _Served(NamedTuple):
    found: Pretrained
    config: StrataConfig
    tokenizer: PreTrainedTokenizerBase
    is_loopback: bool


class _Start(NamedTuple):
    """The part of a `Launch` that depends on the engine."""

    engine: str
    model: str
    notes: list[str]
    module: list[str]  # for `python -m`, with the arguments that name the model
    environment: dict[str, str]


def _open(options: ServeOptions) -> _Served:
    if str(options.model).startswith("-"):
        raise StrataError(f"{options.model} is no model. Name the model first, and then the engine's arguments.")
    found = Pretrained.find(options.model, options.revision)
    config = read_plain_config(found)
    if not isinstance(config, StrataConfig):
        raise StrataError(
            f"{found.location} is a stock model, which any engine serves by itself. Run `strata shrink` on it first, "
            "and serve the folder that it writes."
        )
    if (tokenizer := found.read_tokenizer()) is None:
        raise StrataError(f"{found.location} has no tokenizer, which a server needs. Save the source's into it.")
    return _Served(found, config, tokenizer, _check_address(options.host, options.port))


def _through_vllm(served: _Served, arguments: Sequence[str], with_trial: bool = False) -> _Start:
    """The plugin gives its notes itself, once it knows the size of a block."""
    found = served.found
    check_servable(served.config)  # first, since installing vLLM would not help then
    _check_installed("vllm")
    check_vllm_version(_vllm_version())
    environment = on_loopback(os.environ) if served.is_loopback else dict(os.environ)
    model = [found.location] + ([] if found.revision is None else ["--revision", found.revision])
    if with_trial:
        for name in found.tensor_names():
            check_tensor(name)
        check_in_vllm(["--model", *model, *arguments], on_loopback(os.environ))
    # `vllm serve` asks for the version of a package named vllm, so a build with another name gets the server alone.
    if any(importlib.metadata.distributions(name="vllm")):
        module = ["vllm.entrypoints.cli.main", "serve", *model]
    else:
        module = ["vllm.entrypoints.launchers.api_server.entry", "--model", *model]
    return _Start("vllm", found.location, [], module, environment)


def _through_transformers(served: _Served, arguments: Sequence[str]) -> _Start:
    found, notes = served.found, []
    _check_installed("transformers")
    _check_for_transformers(arguments)
    model = f"{found.location}@{found.revision}" if found.revision and found.commit else found.location
    if not served.tokenizer.is_fast:
        notes.append("`transformers serve` cannot stream without a tokenizer.json, which this model lacks.")
    return _Start("transformers", model, notes, ["strata.serving.transformers_serve", model], dict(os.environ))


def _through_either(served: _Served, arguments: Sequence[str]) -> _Start:
    """vLLM if it can serve the model, and else transformers, with the reason."""
    try:
        return _through_vllm(served, arguments, with_trial=True)
    except HubError:
        raise
    except StrataError as error:
        cause = without_other_engine(str(error))
    try:
        start = _through_transformers(served, arguments)
    except StrataError as error:
        raise StrataError(f"Neither engine can serve this model.\n  vllm: {cause}\n  transformers: {error}") from error
    if find_spec("vllm") is not None:
        start.notes.insert(0, f"transformers serves it, one request at a time. {cause}")
    return start


def prepare(options: ServeOptions, arguments: Sequence[str] = ()) -> Launch:
    """The engine's command, which ends with `arguments`. No weights are read.

    Raises:
        StrataError: If the engine is not installed, cannot serve this model in this way, or could not listen.
    """
    served = _open(options)
    through = {"auto": _through_either, "vllm": _through_vllm, "transformers": _through_transformers}[options.engine]
    engine, model, notes, module, environment = through(served, arguments)
    if not served.tokenizer.chat_template:
        notes.append("The tokenizer has no chat template, so use /v1/completions.")
    # With -P, no folder in the working directory can hide a package.
    command = [sys.executable, "-P", "-m", *module, "--host", options.host, "--port", str(options.port), *arguments]
    host = f"[{options.host}]" if ":" in options.host else options.host
    return Launch(engine, f"http://{host}:{options.port}/v1", model, notes, command, environment)
