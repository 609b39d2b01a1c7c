"""`strata serve`: refuse what an engine cannot do, and then become that engine."""

import importlib.metadata
import ipaddress
import os
import socket
import sys
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from typing import NamedTuple, NoReturn

from transformers import PreTrainedTokenizerBase

from strata.configuration_strata import StrataConfig
from strata.convert.source import Pretrained, read_plain_config
from strata.errors_strata import StrataError
from strata.serving.limits import check_servable, check_vllm_version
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


def _missing(engine: str) -> list[str]:
    return [name for name in _PACKAGES[engine] if find_spec(name) is None]


def _choose_engine(asked: str) -> str:
    engine = ("transformers" if _missing("vllm") else "vllm") if asked == "auto" else asked
    if missing := _missing(engine):
        other = ', or `pip install ".[vllm]"` for vLLM' * (asked == "auto")
        raise StrataError(
            f"Serving through {engine} needs {', '.join(missing)}. In Strata's checkout, run "
            f'`pip install ".[{_EXTRAS[engine]}]"`{other}.'
        )
    return engine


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


def _vllm_command(found: Pretrained) -> list[str]:
    """`vllm serve` asks for the version of a package named vllm, so a build with another name gets the server alone."""
    revision = [] if found.revision is None else ["--revision", found.revision]
    if any(importlib.metadata.distributions(name="vllm")):
        return ["vllm.entrypoints.cli.main", "serve", found.location, *revision]
    return ["vllm.entrypoints.launchers.api_server.entry", "--model", found.location, *revision]


def _check_for_transformers(arguments: Sequence[str]) -> None:
    words = [word for argument in arguments for word in argument.split("=", 1)]
    for flag, value in zip(words, [*words[1:], None], strict=False):
        if flag == "--continuous-batching" or flag.startswith("--cb-"):
            cause = (
                "its paged cache cannot hold global and local heads apart. For continuous batching use --engine vllm"
            )
        elif flag == "--compile":
            cause = "its static cache cannot hold global and local heads apart. Leave it out, or use --engine vllm"
        elif flag == "--attn-implementation" and value not in _ATTENTION:
            cause = f"Strata attends through {', '.join(_ATTENTION)} only. Name one of those"
        else:
            continue
        raise StrataError(f"`transformers serve` cannot run a Strata model with {flag}: {cause}.")


def _open(options: ServeOptions) -> tuple[Pretrained, StrataConfig, PreTrainedTokenizerBase]:
    if str(options.model).startswith("-"):
        raise StrataError(f"{options.model} is no model. Name the model first, and then the engine's arguments.")
    found = Pretrained.find(options.model, options.revision)
    if not isinstance(config := read_plain_config(found), StrataConfig):
        raise StrataError(
            f"{found.location} is a stock model, which any engine serves by itself. Run `strata localize` on it first, "
            "and serve the folder that it writes."
        )
    if (tokenizer := found.read_tokenizer()) is None:
        raise StrataError(f"{found.location} has no tokenizer, which a server needs. Save the source's into it.")
    return found, config, tokenizer


def prepare(options: ServeOptions, arguments: Sequence[str] = ()) -> Launch:
    """The engine's command, which ends with `arguments`. No weights are read.

    Raises:
        StrataError: If the engine is not installed, cannot serve this model in this way, or could not listen.
    """
    engine = _choose_engine(options.engine)
    found, config, tokenizer = _open(options)
    model, notes, environment = found.location, [], dict(os.environ)
    if engine == "vllm":
        # The plugin gives their notes itself, once it knows the size of a block.
        check_vllm_version(importlib.import_module("vllm").__version__)
        check_servable(config)
        module = _vllm_command(found)
    else:
        _check_for_transformers(arguments)
        model += f"@{found.revision}" if found.revision and found.commit else ""
        module = ["strata.serving.transformers_serve", model]
        if not tokenizer.is_fast:
            notes.append("`transformers serve` cannot stream without a tokenizer.json, which this model lacks.")
    if not tokenizer.chat_template:
        notes.append("The tokenizer has no chat template, so use /v1/completions.")
    if _check_address(options.host, options.port) and engine == "vllm":
        environment = on_loopback(environment)
    # With -P, no folder in the working directory can hide a package.
    command = [sys.executable, "-P", "-m", *module, "--host", options.host, "--port", str(options.port), *arguments]
    host = f"[{options.host}]" if ":" in options.host else options.host
    return Launch(engine, f"http://{host}:{options.port}/v1", model, notes, command, environment)
