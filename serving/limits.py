"""What the vLLM plugin can serve, judged from a config or a version alone. It loads neither vLLM nor torch."""

from typing import TYPE_CHECKING

from strata.errors_strata import StrataError

if TYPE_CHECKING:
    from strata.configuration_strata import StrataConfig
    from strata.plan_strata import Plan

SMALLEST_BLOCK, LARGEST_BLOCK = 16, 256  # tokens in a page of the engine's cache, unless --block-size is the largest
SERVED_FORMAT = 3  # the newest whose every field is served or refused here. It does not follow STRATA_FORMAT

TESTED_VLLM = "0.32"  # it ran on its compiled CPU kernels, and in Triton's interpreter

_OTHER_ENGINE = "`strata serve --engine transformers`"


def _check_layers(plan: "Plan") -> None:
    layers = plan.layers
    refused = {
        "recurrent layers": any(layer.is_recurrent for layer in layers),
        "layers that read another layer's keys": any(layer.shares is not None for layer in layers),
        "heads of several widths": len({layer.head_dim for layer in layers if layer.kv_heads}) > 1,
    }
    if found := [name for name, is_present in refused.items() if is_present]:
        raise StrataError(f"The vLLM plugin cannot serve {' or '.join(found)}, as this model has. Use {_OTHER_ENGINE}.")


def check_servable(config: "StrataConfig") -> list[str]:
    """Refuse what the plugin cannot reproduce, and return what a user should know about the rest."""
    if config.strata_format not in range(1, SERVED_FORMAT + 1):
        raise StrataError(
            f"This checkpoint has strata_format {config.strata_format}, but the vLLM plugin serves 1 to "
            f"{SERVED_FORMAT}. Upgrade strata-headquotient."
        )
    quantization = getattr(config, "quantization_config", None)
    if isinstance(quantization, dict) and quantization.get("quant_method") == "bitsandbytes":
        raise StrataError(f"vLLM {TESTED_VLLM} cannot load weights in bitsandbytes' formats. Use {_OTHER_ENGINE}.")
    return check_plan_servable(config.plan)


def check_plan_servable(plan: "Plan") -> list[str]:
    """As `check_servable`, for a plan that no folder has yet."""
    if plan.sparse_v:
        raise StrataError(
            f"vLLM cannot reproduce sparse V, which this model has on (sparse_v_threshold). Use {_OTHER_ENGINE}."
        )
    _check_layers(plan)
    if count := sum(head.graph for row in plan.heads for head in row):
        return [
            f"A request to vLLM carries no graph, so the graph heads ({count}) run as local heads, as they do in any "
            "call without a graph."
        ]
    return []


def check_tensor(name: str) -> None:
    if name.endswith((".k_scale", ".v_scale", ".kv_scale")):
        raise StrataError(
            f"This checkpoint has scales for an FP8 cache ({name}), but the plugin's FP8 cache has scale 1. "
            "Convert a checkpoint without them."
        )


def without_other_engine(refusal: str) -> str:
    """A refusal of the plugin's, for a user who has been through to transformers already."""
    return refusal.replace(f" Use {_OTHER_ENGINE}.", "")


def is_tested_vllm(version: str) -> bool:
    """Any patch release and any build counts, such as 0.32.1+cpu."""
    return version.startswith(f"{TESTED_VLLM}.")


def check_vllm_version(version: str) -> None:
    """Refuse a vLLM that the plugin was not tested on. It subclasses internals, which change in any release."""
    if not is_tested_vllm(version):
        raise StrataError(
            f"Strata's plugin does not support vLLM {version}. "
            f'Install {TESTED_VLLM} with `pip install ".[vllm]"` in Strata\'s checkout.'
        )
