"""Convert a tiny random model of every causal family of transformers under a mixed plan, and print a Markdown table.

A family works if the written folder equals the source's own eager attention under the plan's masks: in one pass, and
cached in a left-padded batch. That check shares nothing with the conversion's own, which has every head global.

    python benchmarks/families.py [FAMILY ...]
"""

import json
import os
import re
import resource
import signal
import sys
import tempfile
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import fields
from itertools import pairwise
from pathlib import Path
from typing import Any
from unittest import mock

os.environ["HF_HUB_OFFLINE"] = "1"  # some families would fetch kernels or a tower's config

import torch
import transformers
from transformers import CONFIG_MAPPING
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from strata import StrataError, StrataForCausalLM, convert_model
from strata.convert.hosting import stock_class
from strata.convert.source import open_source

SECONDS, BYTES, PARAMETERS = 20, 12 * 2**30, 40_000_000  # for each family
TOKENS, PADS, WINDOW, SINKS, VOCAB = 40, 9, 5, 2, 128
TOLERANCE = 2e-4  # of the spread of the logits

# What a config calls its sizes. Each family gets those that it has.
_SIZES = {
    4: "num_hidden_layers num_attention_heads decoder_layers decoder_attention_heads encoder_attention_heads "
    "num_experts num_local_experts n_routed_experts moe_num_experts mamba_n_heads mamba_num_heads n_mamba_heads "
    "rotary_dim hidden_size_per_layer_input laurel_rank swa_num_attention_heads num_layers encoder_layers",
    2: "num_key_value_heads num_experts_per_tok moe_topk moe_k linear_num_key_heads linear_num_value_heads "
    "num_kv_heads swa_num_key_value_heads depth attn_layer_period n_shared_experts",
    1: "n_group topk_group n_groups mamba_n_groups mamba_ngroups first_k_dense_replace attn_layer_offset",
    16: "head_dim linear_key_head_dim linear_value_head_dim v_head_dim swa_head_dim swa_v_head_dim kv_lora_rank "
    "q_lora_rank mamba_d_state ssm_state_size state_size mamba_chunk_size chunk_size block_multiple_of kv_channels",
    32: "global_head_dim mamba_d_head mamba_head_dim intermediate_size moe_intermediate_size ffn_dim n_inner dff "
    "shared_expert_intermediate_size shared_intermediate_size intermediate_size_mlp decoder_ffn_dim encoder_ffn_dim "
    "ffn_hidden_size expert_ffn_hidden_size dense_intermediate_size moe_shared_expert_intermediate_size "
    "prefix_dense_intermediate_size",
    64: "hidden_size word_embed_proj_dim embedding_size lru_width out_hidden_size output_proj_dims",
    VOCAB: "vocab_size vocab_size_per_layer_input unpadded_vocab_size mamba_d_ssm",
    256: "max_position_embeddings original_max_position_embeddings",
    7: "sliding_window attention_window_size attention_chunk_size",
}
SETTINGS: dict[str, Any] = {name: size for size, names in _SIZES.items() for name in names.split()}
SETTINGS |= {"is_decoder": True, "initializer_range": 0.1, "init_std": 0.1, "num_kv_shared_layers": 2}
SETTINGS |= {"attn_layer_indices": [1, 3], "full_attn_idxs": [1, 3]}
# What these sizes alone do not make a valid model of.
FAMILY_SETTINGS: dict[str, dict[str, Any]] = {
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "gpt_neo": {"attention_types": [[["local", "global"], 2]], "window_size": 7},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"num_heads": 8},
    "zaya": {"num_experts_per_tok": 1},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 2},
}


def tiny_settings(kind: Any) -> dict[str, Any]:
    default, names = kind(), {field.name for field in fields(kind)}
    aliases = {name: name if name in names else kind.attribute_map.get(name) for name in SETTINGS}
    settings = {alias: SETTINGS[name] for name, alias in aliases.items() if alias in names}
    if "qk_rope_head_dim" in names:
        settings = {name: value for name, value in settings.items() if name != "head_dim"} | {"num_key_value_heads": 4}
    if getattr(default, "sliding_window", 0) is None:
        settings.pop("sliding_window", None)
    for name in names:
        value = vars(default).get(name)
        if name.endswith(("_token_id", "_token_index")) and value is not None:
            settings[name] = 0 if name == "pad_token_id" else VOCAB - 1
        elif name in kind.sub_configs and value is not None:
            settings[name] = tiny_settings(type(value)) | {"model_type": value.model_type}
        elif name in ("layer_types", "layers_block_type", "mlp_layer_types") and value:
            kinds = sorted(
                set(value), key=lambda layer_type: ("full" in layer_type or layer_type == "attention", layer_type)
            )
            settings[name] = (kinds * 4)[-4:]  # each kind, and one that sees everything last
    return settings | FAMILY_SETTINGS.get(kind.model_type, {})


def tiny_model(family: str) -> Any:
    config = CONFIG_MAPPING[family](**tiny_settings(CONFIG_MAPPING[family]))
    kind = stock_class(config)
    with torch.device("meta"):
        if (count := kind(config).num_parameters()) > PARAMETERS:
            raise MemoryError(f"it has {count:,} parameters")
    torch.manual_seed(0)
    model = kind._from_config(config, attn_implementation="eager").eval()
    for parameter in model.parameters():  # fresh biases and gates are 0 and fresh norms 1, which would hide a fault
        if parameter.ndim <= 1 or not parameter.any():
            parameter.add_(0.1 * torch.randn_like(parameter))
    return model


def mixed_plan(localizable: Any) -> list[list[str]]:
    return [
        ["LOCAL" if can and (layer + head) % 2 != (len(localizable) % 2) else "GLOBAL" for head, can in enumerate(row)]
        for layer, row in enumerate(localizable)
    ]


@contextmanager
def under_masks(source: Any, config: Any) -> Iterator[None]:
    """Add the plan's masks to those of the source's own eager attention."""

    def masking(eager: Any) -> Any:
        def attend(module: Any, query: Any, key: Any, value: Any, attention_mask: Any, *more: Any, **named: Any) -> Any:
            shares, at = config.attention_layers[module.layer_idx].shares, torch.arange(query.shape[2])
            is_far = (at[:, None] - at >= WINDOW) & (at >= SINKS)
            modes = config.head_modes[module.layer_idx if shares is None else shares]
            hidden = torch.stack([is_far & (mode == "LOCAL") for mode in modes])
            hidden = hidden.repeat_interleave(query.shape[1] // len(modes), 0)
            mask = torch.where(hidden[None], torch.finfo(query.dtype).min, attention_mask)
            return eager(module, query, key, value, mask, *more, **named)

        return attend

    with ExitStack() as stack:
        for code in {sys.modules[type(module).__module__] for module in source.modules()}:
            if eager := getattr(code, "eager_attention_forward", None):
                stack.enter_context(mock.patch.object(code, "eager_attention_forward", masking(eager)))
        yield


def difference(source: Any, model: StrataForCausalLM) -> float:
    """The largest one from the masked source's logits, as a share of their spread."""
    ids = torch.randint(1, VOCAB - 1, (2, TOKENS), generator=torch.Generator().manual_seed(1))
    with under_masks(source, model.config):
        expected = torch.cat([source(input_ids=row, use_cache=False).logits[0] for row in (ids[:1], ids[1:, PADS:])])
    spread, unmasked = expected.max() - expected.min(), source(input_ids=ids[:1], use_cache=False).logits[0]
    if model.config.plan.has_local_heads and (unmasked - expected[:TOKENS]).abs().max() < 5 * TOLERANCE * spread:
        raise AssertionError("the plan's masks change too little to show a fault")
    mask, cache = (torch.arange(TOKENS) >= torch.tensor([[0], [PADS]])).long(), model.new_cache()
    steps = pairwise([0, 17, 18, 31, *range(32, TOKENS + 1)])
    cached = torch.cat([model(ids[:, start:end], mask[:, :end], cache=cache).logits for start, end in steps], dim=1)
    passes = model(ids, mask, use_cache=False).logits, cached
    return float(torch.stack([logits[mask.bool()] - expected for logits in passes]).abs().max() / spread)


def _first_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:160]}"


@torch.no_grad()
def try_family(family: str, folder: Path) -> tuple[str, str]:
    """The outcome, and a remark or the reason."""
    try:
        source = tiny_model(family)
        source(input_ids=torch.ones(1, 4, dtype=torch.long), use_cache=False)
        source.save_pretrained(folder / "source")
    except Exception as error:
        print(_first_line(error), file=sys.stderr)
        return "not tried", "These settings make no tiny stock model that runs on text alone."
    try:
        modes = mixed_plan(open_source(folder / "source").config.localizable)
        (folder / "plan.json").write_text(json.dumps(modes))
        convert_model(folder / "source", folder / "out", plan=folder / "plan.json", window=WINDOW, sinks=SINKS)
    except StrataError as error:
        reason = str(error).rpartition("cannot be hosted. ")[2]
        return "refused", re.sub(
            r" by \S+ (.*?), on \d+ tokens.*| \(\w+Error: .*\)(?=\.$)", lambda m: f" {m[1]}." if m[1] else "", reason
        )
    model = StrataForCausalLM.from_pretrained(folder / "out")
    if not (found := difference(source, model)) <= TOLERANCE:
        return "WRONG", f"Its logits differ by {found:.1e} of their spread."
    if not model.config.plan.has_local_heads:
        return "works", "Hosted. Every layer slides in this config, so no head can be made local."
    return "works", "Hosted." if model.config.is_hosted else "On Strata's own decoder."


def _time_out(*_: Any) -> None:
    raise KeyboardInterrupt  # which no library takes for a fault of the model


def main(families: list[str]) -> int:
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    resource.setrlimit(resource.RLIMIT_DATA, (BYTES, BYTES))
    signal.signal(signal.SIGPROF, _time_out)
    rows, counts = defaultdict(list), Counter[str]()
    for family in families or sorted(set(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES) - {"strata"}):
        signal.setitimer(signal.ITIMER_PROF, SECONDS)
        try:
            with tempfile.TemporaryDirectory() as folder:
                outcome, remark = try_family(family, Path(folder))
        except (Exception, KeyboardInterrupt) as error:  # torch may turn the timer's interrupt into another error
            if not signal.getitimer(signal.ITIMER_PROF)[0]:
                outcome, remark = "not tried", f"It took over {SECONDS} s of CPU."
            elif isinstance(error, Exception):
                outcome, remark = "CRASHED", _first_line(error)
            else:
                raise
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(family, outcome, remark, file=sys.stderr, flush=True)
        rows[outcome, remark].append(family)
        counts[outcome] += 1
    print(f"transformers {transformers.__version__}:", ", ".join(f"{count} {name}" for name, count in counts.items()))
    print("\n| Outcome | Why | Families |\n|---|---|---|")
    for (outcome, remark), names in sorted(rows.items(), key=lambda row: (row[0][0], len(row[1])), reverse=True):
        print(f"| {outcome.capitalize()} | {remark} | {', '.join(f'`{name}`' for name in names)} |")
    return int(counts["WRONG"] + counts["CRASHED"] > 0)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
