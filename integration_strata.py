"""Introducing the model to tools that go by tables of names, once a program has imported them."""

import sys


def introduce_to_peft(family: str) -> None:
    """PEFT knows an adapter's default targets by model type. Ours are those of the family whose names we have."""
    for name, table in getattr(sys.modules.get("peft.utils.constants"), "__dict__", {}).items():
        if name.startswith("TRANSFORMERS_MODELS_TO_") and "llama" in table:
            table["strata"] = table.get(family, table["llama"])


def introduce_to_server() -> None:
    """`transformers serve` looks `architectures` up among transformers' own names. The Auto class finds ours."""
    if server := sys.modules.get("transformers.cli.serving.model_manager"):
        names = server.transformers  # importing a processor puts another copy of this module in `sys.modules`
        vars(names).setdefault("StrataForCausalLM", names.AutoModelForCausalLM)
