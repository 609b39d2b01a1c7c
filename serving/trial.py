"""Asking the installed vLLM whether it can serve a folder on this machine, in a process of its own.

vLLM makes its config from the server's own arguments, and builds a hosted model with no weights. So the trial finds
what a Strata config cannot tell: a missing GPU, a cache type or a flag that is refused, a family that vLLM lacks.
"""

import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NoReturn

from strata.errors_strata import StrataError

_QUOTED_CHARACTERS = 600


def check_in_vllm(arguments: Sequence[str], environment: Mapping[str, str]) -> None:
    """Raise what vLLM's server would refuse, given these arguments, before it reads any weights."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-P", "-m", __name__, folder, *arguments]
        result = subprocess.run(command, env=environment, stdin=subprocess.DEVNULL, capture_output=True)
        if (refusal := Path(folder, "refusal")).exists():
            raise StrataError(refusal.read_text(encoding="utf-8"))
    if result.returncode:
        raise StrataError(f"vLLM ended with status {result.returncode} while it was tried. --engine vllm shows why.")


def _engine_config(arguments: Sequence[str]) -> Any:
    from vllm.platforms import current_platform

    if current_platform.is_unspecified():
        raise StrataError("This build of vLLM finds no device that it can run on.")

    from vllm.engine.arg_utils import AsyncEngineArgs
    from vllm.entrypoints.cli.serve import make_arg_parser
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    class Parser(FlexibleArgumentParser):
        def error(self, message: str) -> NoReturn:
            raise StrataError(f"vLLM refuses the command line: {message}.")

    parsed = make_arg_parser(Parser()).parse_args(list(arguments))
    return AsyncEngineArgs.from_cli_args(parsed).create_engine_config()


def _build_empty(config: Any, folder: Path) -> None:
    """On one rank, whatever the server will have."""
    import torch
    from vllm.config import ParallelConfig, set_current_vllm_config
    from vllm.distributed import ensure_model_parallel_initialized, init_distributed_environment
    from vllm.model_executor.model_loader.utils import initialize_model
    from vllm.utils.torch_utils import set_default_torch_dtype

    config.parallel_config = ParallelConfig()
    with set_current_vllm_config(config):
        init_distributed_environment(1, 0, (folder / "group").as_uri(), local_rank=0, backend="gloo")
        ensure_model_parallel_initialized(1, 1)
        with set_default_torch_dtype(config.model_config.dtype), torch.device("meta"):
            initialize_model(config)


def _in_words(error: Exception) -> str:
    if hasattr(error, "errors"):  # pydantic wraps what a config's own checks raise
        first = error.errors()[0]
        error = first.get("ctx", {}).get("error") or ValueError(f"{' '.join(map(str, first['loc']))}: {first['msg']}")
    words = " ".join(str(error).split())
    return words if isinstance(error, StrataError) else f"vLLM says: {words[:_QUOTED_CHARACTERS]}"


def _refusal(arguments: Sequence[str], folder: Path) -> str | None:
    if find_spec("vllm") is None or find_spec("vllm.engine") is None:  # nothing to ask
        return None
    try:
        config = _engine_config(arguments)
    except Exception as error:  # the server makes the very same calls
        return _in_words(error)
    if not config.model_config.hf_config.is_hosted:
        return None
    try:
        _build_empty(config, folder)
    except (ValueError, NotImplementedError) as error:
        return _in_words(error)
    except Exception:  # a layer that cannot be built without its device says nothing about the server
        pass
    return None


if __name__ == "__main__":
    scratch = Path(sys.argv[1])
    if (found := _refusal(sys.argv[2:], scratch)) is not None:
        (scratch / "refusal").write_text(found, encoding="utf-8")
    os._exit(0)  # without waiting for the engine's threads
