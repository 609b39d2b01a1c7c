from strata.workflows.auditing import audit, select
from strata.workflows.confirmation import confirm, evaluate_perplexity, evaluate_retrieval, evaluate_semantic
from strata.workflows.conversion import convert_model
from strata.workflows.graph_training import train_graph
from strata.workflows.importing import preview_import
from strata.workflows.localization import localize
from strata.workflows.modules import find_modules
from strata.workflows.profiling import profile
from strata.workflows.publishing import push
from strata.workflows.sparse_v import evaluate_sparse_v
from strata.workflows.verification import verify

__all__ = [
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
