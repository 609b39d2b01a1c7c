"""Strata: shrink a transformers model's KV cache by giving each head the window and the bits that it needs.

Importing the package registers it with `AutoConfig`, `AutoModel`, `AutoModelForCausalLM` and `AutoTokenizer`.
It loads neither torch nor transformers: each public name is imported on first use.
"""

import importlib
from typing import TYPE_CHECKING, Any

from strata.errors_strata import StrataError, VerificationError
from strata.registration import register_when_loaded

if TYPE_CHECKING:
    from strata.cache_strata import StrataCache
    from strata.configuration_strata import StrataConfig
    from strata.graph_strata import Event, Node, PredicateGraph, Scope
    from strata.modeling_strata import StrataForCausalLM, StrataModel
    from strata.tokenization_strata import StrataTokenizer
    from strata.workflows.audit import audit
    from strata.workflows.confirm import (
        confirm,
        evaluate_perplexity,
        evaluate_replies,
        evaluate_retrieval,
        evaluate_semantic,
        evaluate_tasks,
    )
    from strata.workflows.convert import convert_model, preview_import
    from strata.workflows.dry_run import preview_shrink
    from strata.workflows.eval_sparse_v import evaluate_sparse_v
    from strata.workflows.export import export
    from strata.workflows.graph_train import train_graph
    from strata.workflows.localize import localize
    from strata.workflows.modules import find_modules
    from strata.workflows.profile import profile
    from strata.workflows.push import push
    from strata.workflows.select import select
    from strata.workflows.shrink import shrink
    from strata.workflows.verify import verify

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
    "evaluate_replies",
    "evaluate_retrieval",
    "evaluate_semantic",
    "evaluate_sparse_v",
    "evaluate_tasks",
    "export",
    "find_modules",
    "localize",
    "preview_import",
    "preview_shrink",
    "profile",
    "push",
    "select",
    "shrink",
    "train_graph",
    "verify",
]

_HOMES = {
    "Event": "strata.graph_strata",
    "Node": "strata.graph_strata",
    "PredicateGraph": "strata.graph_strata",
    "Scope": "strata.graph_strata",
    "StrataCache": "strata.cache_strata",
    "StrataConfig": "strata.configuration_strata",
    "StrataForCausalLM": "strata.modeling_strata",
    "StrataModel": "strata.modeling_strata",
    "StrataTokenizer": "strata.tokenization_strata",
    "audit": "strata.workflows.audit",
    "confirm": "strata.workflows.confirm",
    "convert_model": "strata.workflows.convert",
    "evaluate_perplexity": "strata.workflows.confirm",
    "evaluate_retrieval": "strata.workflows.confirm",
    "evaluate_semantic": "strata.workflows.confirm",
    "evaluate_sparse_v": "strata.workflows.eval_sparse_v",
    "export": "strata.workflows.export",
    "evaluate_tasks": "strata.workflows.confirm",
    "evaluate_replies": "strata.workflows.confirm",
    "find_modules": "strata.workflows.modules",
    "localize": "strata.workflows.localize",
    "preview_import": "strata.workflows.convert",
    "profile": "strata.workflows.profile",
    "push": "strata.workflows.push",
    "select": "strata.workflows.select",
    "preview_shrink": "strata.workflows.dry_run",
    "shrink": "strata.workflows.shrink",
    "train_graph": "strata.workflows.graph_train",
    "verify": "strata.workflows.verify",
}
_MODULES = ("configuration_strata", "corpus", "eval", "modeling_strata")

register_when_loaded()


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return importlib.import_module(f"strata.{name}")
    if name in _HOMES:
        return getattr(importlib.import_module(_HOMES[name]), name)
    raise AttributeError(f"module 'strata' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__, *_MODULES})
