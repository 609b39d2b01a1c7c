"""Strata: shrink a transformers model's KV cache by making some of its heads local.

Importing the package registers it with `AutoConfig`, `AutoModel`, `AutoModelForCausalLM` and `AutoTokenizer`.
"""

import importlib
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

try:
    from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, AutoTokenizer

    from strata.cache_strata import StrataCache
    from strata.configuration_strata import StrataConfig
    from strata.errors_strata import StrataError, VerificationError
    from strata.graph_strata import Event, Node, PredicateGraph, Scope
    from strata.modeling_strata import StrataForCausalLM, StrataModel
    from strata.tokenization_strata import StrataTokenizer
except KeyboardInterrupt:
    # These imports take seconds, and run before the command can set up its own handling of Ctrl-C.
    if Path(sys.argv[0]).stem != "strata":
        raise
    print("Interrupted. No output was written.", file=sys.stderr)
    raise SystemExit(130) from None

if TYPE_CHECKING:
    from strata.workflows import (
        audit,
        confirm,
        convert_model,
        evaluate_perplexity,
        evaluate_retrieval,
        evaluate_semantic,
        evaluate_sparse_v,
        find_modules,
        localize,
        preview_import,
        profile,
        push,
        select,
        train_graph,
        verify,
    )

__version__ = "0.1.0"
__all__ = [
    "Event",
    "Node",
    "PredicateGraph",
    "Scope",
    "StrataCache",
    "StrataConfig",
    "StrataError",
    "StrataForCausalLM",
    "StrataModel",
    "StrataTokenizer",
    "VerificationError",
    "audit",
    "confirm",
    "convert_model",
    "evaluate_perplexity",
    "evaluate_retrieval",
    "evaluate_semantic",
    "evaluate_sparse_v",
    "find_modules",
    "localize",
    "preview_import",
    "profile",
    "push",
    "select",
    "train_graph",
    "verify",
]

AutoConfig.register(StrataConfig.model_type, StrataConfig, exist_ok=True)
AutoModel.register(StrataConfig, StrataModel, exist_ok=True)
AutoModelForCausalLM.register(StrataConfig, StrataForCausalLM, exist_ok=True)
# A checkpoint that names another tokenizer class keeps it.
AutoTokenizer.register(StrataConfig, StrataTokenizer, exist_ok=True)


def __getattr__(name: str) -> Any:
    """Load the workflows, and the libraries that only they need, on first use."""
    if name == "eval":
        return importlib.import_module("strata.eval")
    if name in __all__:
        return getattr(importlib.import_module("strata.workflows"), name)
    raise AttributeError(f"module 'strata' has no attribute {name!r}")
