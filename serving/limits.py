"""What the vLLM plugin can serve, judged from a config or a version alone. It loads neither vLLM nor torch."""

from typing import TYPE_CHECKING

from strata.errors_strata import StrataError

if TYPE_CHECKING:
    from strata.configuration_strata import StrataConfig
    from strata.plan_strata import Plan

BLOCK_SIZE = 32  # tokens in a block of the engine's cache: the least that both its CPU and its GPU kernels take
SERVING_SINKS = BLOCK_SIZE
SERVED_FORMAT = 3  # the newest whose every field is served or refused here. It does not follow STRATA_FORMAT

TESTED_VLLM = "0.32"  # it ran on its compiled CPU kernels, and in Triton's interpreter

_UNSERVED = ("key_bits", "value_bits", "head_bits", "calibration", "sparse_v_threshold")
_OTHER_ENGINE = "`strata serve --engine transformers`"


def fits_blocks(window: int | None, sinks: int, block_size: int) -> bool:
    """Whether the engine's own kernel can attend over this window and these sinks."""
    return window is None or sinks == 0 or (sinks % block_size == 0 and window >= block_size)


def _check_compression(plan: "Plan") -> None:
    used = [name for name in _UNSERVED if getattr(plan.fields, name)]
    if not used:
        return
    features = {"sparse V" if name == "sparse_v_threshold" else "the low-bit cache": None for name in used}
    raise StrataError(
        f"vLLM cannot reproduce {' or '.join(features)}, which this model has on ({', '.join(used)}). Use "
        f"{_OTHER_ENGINE}. `strata shrink MODEL --engine vllm --out DIR` chooses a plan that vLLM can serve."
    )


def _check_layers(plan: "Plan") -> None:
    layers = plan.layers
    refused = {
        "recurrent layers": any(layer.is_recurrent for layer in layers),
        "layers that read another layer's keys": any(layer.shares is not None for layer in layers),
        "heads of several widths": len({layer.head_dim for layer in layers if layer.kv_heads}) > 1,
    }
    if found := [name for name, is_present in refused.items() if is_present]:
        raise StrataError(f"The vLLM plugin cannot serve {' or '.join(found)}, as this model has. Use {_OTHER_ENGINE}.")


def _slow_path_note(plan: "Plan", block_size: int) -> str | None:
    if not plan.has_local_heads or fits_blocks(window := plan.local_windows[0], plan.sinks, block_size):
        return None
    if missing := -plan.sinks % block_size:
        cause, flag = f"{plan.sinks} sinks do not fill whole blocks", f"--sinks {plan.sinks + missing}"
    else:
        cause, flag = f"A window of {window} with sinks is shorter than a block", f"--window {block_size}"
    return (
        f"{cause} of {block_size} tokens, so in vLLM such heads take a slower path, with the same results. "
        f"For the engine's own kernel, choose the plan with `strata shrink --engine vllm`, or keep its heads with "
        f"`strata convert MODEL {flag} --out DIR`."
    )


def check_servable(config: "StrataConfig", block_size: int = BLOCK_SIZE) -> list[str]:
    """Refuse what the plugin cannot reproduce, and return what a user should know about the rest."""
    if config.strata_format not in range(1, SERVED_FORMAT + 1):
        raise StrataError(
            f"This checkpoint has strata_format {config.strata_format}, but the vLLM plugin serves 1 to "
            f"{SERVED_FORMAT}. Upgrade strata-headquotient."
        )
    return check_plan_servable(config.plan, block_size)


def check_plan_servable(plan: "Plan", block_size: int = BLOCK_SIZE) -> list[str]:
    """As `check_servable`, for a plan that no folder has yet."""
    _check_compression(plan)
    _check_layers(plan)
    notes = [_slow_path_note(plan, block_size)]
    if count := sum(head.graph for row in plan.heads for head in row):
        notes.append(
            f"A request to vLLM carries no graph, so the graph heads ({count}) run as local heads, as they do in any "
            "call without a graph."
        )
    return [note for note in notes if note]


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
