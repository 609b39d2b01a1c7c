"""The model on a GPU: checks the Triton kernels against plain torch, and then times them.

    python benchmarks/gpu.py --out gpu.md

It runs from a bare checkout, with random weights and no network. The tables are written anew after every cell, and no
cell is begun that would be likely to end after `--seconds`.
"""

# ruff: noqa: E402

import argparse
import importlib.util
import json
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from importlib import metadata
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

HERE = Path(__file__).resolve().parent
if importlib.util.find_spec("strata") is None:  # the checkout is the package, whatever its folder is called
    _spec: Any = importlib.util.spec_from_file_location("strata", HERE.parent / "__init__.py")
    sys.modules["strata"] = importlib.util.module_from_spec(_spec)
    _spec.loader.exec_module(sys.modules["strata"])

from strata.attention_strata import Scoring
from strata.backend_strata import FLEX, TRITON, triton_backends
from strata.configuration_strata import StrataConfig
from strata.convert.families import convert_config
from strata.errors_strata import StrataError
from strata.eval.kv_size import kv_size
from strata.eval.speed.profiler import Prompted, time_decode, time_prefill
from strata.eval.speed.variants import STOCK, Variant, streamed_bytes
from strata.generation_strata import CACHE_KEY
from strata.modeling_strata import StrataForCausalLM
from strata.plan_strata import GLOBAL, LOCAL, WIDTHS, HeadSpec, Plan
from strata.quantization_strata import Calibration
from strata.runtime import timing
from strata.runtime.memory import Bandwidth, settled_bytes
from strata.runtime.timing import Spread, take_turns

LLAMA = {
    **{"vocab_size": 128256, "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32},
    **{"num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 131072},
}
GRAPH = "CUDA graph"
_PREFILL_TOKENS = 2**17  # of a batch. Beyond them, stock Llama's activations and cache do not fit in 80 GB.
_CELL_SECONDS, _COMPILE_SECONDS = 30, 180  # set aside for one cell

Cell = tuple[int, int]  # prompt tokens, and rows


class Sizes(NamedTuple):
    llama: dict[str, Any]
    release: dict[str, Any]
    llama_cells: Sequence[Cell]
    release_cells: Sequence[Cell]
    window: int
    checked_tokens: int
    new_tokens: int
    rounds: int


FULL = Sizes(
    llama=LLAMA,
    release=json.loads((HERE / "release-shape.json").read_text()),
    llama_cells=[(32768, 8), (128, 8), (128, 1)],
    release_cells=list(product((8160, 4096, 2048), (16, 8, 4, 1))),
    window=1024,
    checked_tokens=3000,
    new_tokens=32,
    rounds=3,
)
_SMALL = {"vocab_size": 50, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
TINY = Sizes(
    llama=_SMALL | {"num_attention_heads": 4, "num_key_value_heads": 4},
    release=_SMALL | {"num_attention_heads": 4},
    llama_cells=[(12, 2)],
    release_cells=[(12, 1)],
    window=8,
    checked_tokens=16,
    new_tokens=2,
    rounds=1,
)


def plan_of(config: StrataConfig, local: int, window: int) -> Plan:
    """`local` of every four heads are local."""
    modes = [LOCAL if head % 4 >= 4 - local else GLOBAL for head in range(config.kv_heads)]
    return config.plan.dense().with_fields(
        head_modes=[modes] * config.num_hidden_layers, local_window=window, sink_tokens=0
    )


def replayed(step: Callable[[], Any], as_graph: bool) -> Callable[[], Any]:
    """Run `step` once, which compiles its kernels, and return what runs it again."""
    step()
    if not as_graph:
        return step
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    return graph.replay


def _attention_outputs(model: Any, ids: torch.Tensor, scoring: Scoring | None, static: bool) -> torch.Tensor:
    """Of the real tokens in a padded prompt, in a later chunk, and in single steps, which a static cache replays."""
    router, tokens = model.model.layers[0].self_attn.router, ids.shape[1]
    outputs: list[torch.Tensor] = []
    mask, prompt = torch.ones_like(ids), 2 * tokens // 3
    mask[0, : tokens // 3] = 0
    cache, token = model.new_cache(tokens, static=static), ids[:, -3:-2].clone()
    with (
        router.register_forward_pre_hook(lambda _, given: (*given[:4], scoring)),
        router.register_forward_hook(lambda *call: outputs.append(call[2])),
    ):
        for first, last in ((0, prompt), (prompt, tokens - 3)):
            model(ids[:, first:last], attention_mask=mask[:, :last], **{CACHE_KEY: cache})
        step = partial(model, token, **{CACHE_KEY: cache})
        advance = replayed(step, static and ids.is_cuda)
        found = outputs[:3]
        for column in (-2, -1):
            token.copy_(ids[:, column, None])
            advance()
            found.append(outputs[-1].clone())
    return torch.cat(found, dim=2).transpose(1, 2)[mask.bool()].float()


def random_calibration(heads: int, size: int, layers: int = 1) -> Calibration:
    tensors = {"frequencies": 0.8 ** torch.arange(size // 2).repeat(2), "value_means": torch.randn(heads, size) / 2}
    tensors["key_means"] = torch.randn(heads, 2, size) / 2
    for name in ("key_bases", "value_bases"):
        tensors[name] = (0.5 + torch.rand(heads, size, 1)) * torch.linalg.qr(torch.randn(heads, size, size))[0]
    return Calibration.of({f"{i}.{name}": tensor.clone() for i in range(layers) for name, tensor in tensors.items()})


def shrunk_plan(config: StrataConfig, window: int) -> Plan:
    """Shaped like those of `shrink`: a global head in four, windows of up to 16 times `window`, and 2 to 5 bits."""
    kinds = [
        HeadSpec(None, (5, 4)),
        HeadSpec(16 * window, (3, 2)),
        HeadSpec(8 * window, (3, 2)),
        HeadSpec(window, (2, 2)),
    ]
    heads = [[kinds[head % 4] for head in range(config.kv_heads)]] * config.num_hidden_layers
    calibration = random_calibration(config.kv_heads, config.head_size, config.num_hidden_layers)
    plan = config.plan.dense().with_heads(heads)
    return plan.with_fields(sink_tokens=4, exact_window=max(window // 32, 2), calibration=calibration)


def check(sizes: Sizes, device: torch.device, dtype: torch.dtype) -> Iterator[tuple[str, float]]:
    """For each case, the largest relative error of any head's output for any token.

    One layer of each timed shape is enough, and gives both paths the very same keys to quantize.
    """
    llama, release = convert_config(LlamaConfig(**sizes.llama)), StrataConfig(**sizes.release)
    bits = [[[WIDTHS[head % 6], WIDTHS[(head + 3) % 6]] if head else None for head in range(llama.kv_heads)]]
    calibrated = {"head_bits": bits, "calibration": random_calibration(llama.kv_heads, llama.head_size)}
    scoring = Scoring(5.0, torch.randn(llama.num_attention_heads, device=device, dtype=dtype))
    for name, shape, fields, case_scoring, static in (
        ("Llama's heads", llama, {}, None, False),
        (f"The release's heads, {GRAPH}", release, {}, None, True),
        (f"8/4 bits, a softcap and learned sinks, {GRAPH}", llama, {"key_bits": 8, "value_bits": 4}, scoring, True),
        ("Bits for each head, calibrated", llama, calibrated, None, False),
    ):
        heads = {key: getattr(shape, key) for key in ("num_attention_heads", "num_key_value_heads")}
        config = StrataConfig(**_SMALL | heads | fields, head_dim=shape.head_size, initializer_range=0.3)
        config.head_modes, config.local_window = plan_of(config, 3, sizes.window).head_modes, sizes.window
        config.sink_tokens, config.exact_window = 2, max(sizes.window // 8, 2) if fields else None
        model = StrataForCausalLM(config).to(device, dtype).eval()
        ids = torch.randint(config.vocab_size, (2, sizes.checked_tokens), device=device)
        expected = _attention_outputs(model, ids, case_scoring, static=False)
        model.set_attn_implementation(TRITON)
        errors = (_attention_outputs(model, ids, case_scoring, static) - expected).norm(dim=-1) / expected.norm(dim=-1)
        yield name, float(errors.max())


def time_replay(variant: Variant, prompted: Prompted, tokens: int) -> float:
    """As `time_decode`, but greedy steps are replayed from a CUDA graph, with no `generate` around them."""
    token = prompted.ids[:, -1:].clone()

    def step() -> None:
        token.copy_(variant.model(token, plan=variant.plan, **{CACHE_KEY: prompted.cache}).logits.argmax(-1))

    def decode() -> None:
        for _ in range(tokens - 1):
            advance()
            token.tolist()

    with variant.active():
        advance = replayed(step, token.is_cuda)
        token.tolist()  # waits for the device
        return len(token) * (tokens - 1) / timing.seconds(decode)


Speeds = dict[str, list[tuple[float, ...]]]  # by variant: prefill and decoding, round by round


def measure(variants: Sequence[Variant], cell: Cell, sizes: Sizes) -> Speeds:
    """The variants take turns. A first round compiles, and is thrown away."""
    (prefix, batch), model = cell, variants[0].model
    rows = batch if batch * prefix <= _PREFILL_TOKENS else 1
    ids = torch.randint(model.config.vocab_size, (rows, prefix), device=model.device)

    def run(variant: Variant) -> tuple[float, float]:
        if rows < batch:  # or the last variant's freed blocks could crowd out this one's
            settled_bytes(model.device)
        prefill, prompted = time_prefill(variant, ids, sizes.new_tokens)
        prompted = prompted.repeated(batch) if rows < batch else prompted
        return prefill, (time_replay if GRAPH in variant.name else time_decode)(variant, prompted, sizes.new_tokens)

    rounds = take_turns({variant.name: partial(run, variant) for variant in variants}, sizes.rounds, warm_up=1)
    return {name: list(zip(*speeds, strict=True)) for name, speeds in rounds.items()}


def _ratio(speeds: Speeds, name: str, baseline: str, phase: int) -> str:
    return str(Spread.of_ratios(speeds[name][phase], speeds[baseline][phase]))


def _row(*cells: object) -> str:
    return f"| {' | '.join(map(str, cells))} |"


def _table(title: str, *columns: str) -> list[str]:
    return ["", title, "", _row(*columns), "|---" * len(columns) + "|"]


def _variant(name: str, model: Any, plan: Plan, attention: str = TRITON, is_compiled: bool = False) -> Variant:
    """A compiled variant has a static cache, which a graph needs too."""
    size = kv_size(model.config, plan, 1, model.dtype)
    return Variant(name, model, plan, size, is_compiled or GRAPH in name, attention=attention)


def llama_variants(sizes: Sizes, device: torch.device, dtype: torch.dtype) -> list[Variant]:
    """The stock model first, and the two that compile last. All share one set of weights."""
    with device:
        stock = AutoModelForCausalLM.from_config(LlamaConfig(**sizes.llama), dtype=dtype).eval()
    with torch.device("meta"):
        model = StrataForCausalLM(convert_config(stock.config)).eval()
    model.load_state_dict(stock.state_dict(), assign=True)
    plan = plan_of(model.config, 3, sizes.window)
    shrunk = shrunk_plan(model.config, sizes.window)
    plain = _variant("Plain torch", model, plan, "sdpa")
    return [
        Variant(STOCK, stock, None, plain.kv),
        plain,
        _variant("Kernels", model, plan),
        _variant(f"Kernels, {GRAPH}", model, plan),
        _variant("Shrunk, plain torch", model, shrunk, "sdpa"),
        _variant(f"Shrunk, kernels, {GRAPH}", model, shrunk),
        _variant("FlexAttention", model, plan, FLEX),
        _variant("Kernels, compiled", model, plan, is_compiled=True),
    ]


def llama_rows(variants: Sequence[Variant], cell: Cell, sizes: Sizes) -> list[str]:
    speeds = measure(variants, cell, sizes)
    rows = [_row(*cell, "Stock", *(f"{Spread.of(phase).median:,.0f} tokens/s" for phase in speeds[STOCK]), "")]
    (prefix, batch), bandwidth = cell, Bandwidth(variants[0].model.device).measure()
    for variant in variants[1:]:
        limit = batch * bandwidth / (streamed_bytes(variant.model) + variant.kv_bytes(batch, prefix))
        ratios = [_ratio(speeds, variant.name, STOCK, phase) for phase in (0, 1)]
        rows.append(_row(*cell, variant.name, *ratios, f"{Spread.of(speeds[variant.name][1]).median / limit:.0%}"))
    return rows


def release_variants(sizes: Sizes, device: torch.device, dtype: torch.dtype) -> list[Variant]:
    with device:
        model = StrataForCausalLM(StrataConfig(**sizes.release)).to(dtype).eval()
    dense, local = (plan_of(model.config, count, sizes.window) for count in (0, 1))
    named = {"local": local, f"dense, {GRAPH}": dense, f"local, {GRAPH}": local}
    return [_variant("dense", model, dense, "sdpa"), *(_variant(name, model, plan) for name, plan in named.items())]


def release_rows(variants: Sequence[Variant], cell: Cell, sizes: Sizes) -> list[str]:
    speeds = measure(variants, cell, sizes)
    dense, local, dense_graph, local_graph = speeds
    ratios = (local, dense, 0), (local, dense, 1), (local_graph, dense, 1), (local_graph, dense_graph, 1)
    return [_row(*cell, *(_ratio(speeds, *ratio) for ratio in ratios))]


@torch.no_grad()
def main(out: Path, seconds: float = 570, tiny: bool = False) -> None:
    deadline, sizes = time.monotonic() + seconds, TINY if tiny else FULL
    device, kernels = torch.device("cuda" if torch.cuda.is_available() else "cpu"), triton_backends().kernels
    if not kernels.runs_on(device) or (kernels.IS_INTERPRETED and not tiny):
        raise StrataError("This needs an NVIDIA GPU, Ampere or later. TRITON_INTERPRET=1 runs --tiny without one.")
    dtype = torch.float32 if kernels.IS_INTERPRETED else torch.bfloat16
    hardware = "Triton's interpreter" if kernels.IS_INTERPRETED else f"one {torch.cuda.get_device_name(device)}"
    versions = ", ".join(f"{name} {metadata.version(name)}" for name in ("torch", "triton", "transformers"))
    heading = [
        f"On {hardware} ({versions}), with random weights in {str(dtype).removeprefix('torch.')}"
        f"{' at a tiny size' if tiny else ''}. Windows have {sizes.window} tokens. A ratio is taken within a round; "
        f"shown are the median of {sizes.rounds} and their range."
    ]
    checks = _table("The kernels against plain torch:", "Case", "Largest relative error")
    llama = _table(
        f"Llama-3-8B's shape with 75% local, or shrunk, times stock. A batch of over {_PREFILL_TOKENS:,} tokens is "
        "prefilled as one row, which is then copied.",
        *("Prompt", "Batch", "Path", "Prefill", "Decoding", "Of the bandwidth limit"),
    )
    release = _table(
        "The release's shape with 25% local on the kernels, times the dense model on plain torch:",
        *("Prompt", "Batch", "Prefill", "Decoding", f"Decoding, {GRAPH}", f"The same, times dense in a {GRAPH}"),
    )
    notes = [""]

    def save() -> str:
        text = "\n".join([*heading, *checks, *llama, *release, *notes]).rstrip() + "\n"
        out.write_text(text)
        return text

    save()
    torch.manual_seed(0)
    limit = max(8 * torch.finfo(dtype).eps, 1e-4)
    for name, error in check(sizes, device, dtype):
        checks.append(_row(name, f"{error:.1e}"))
        if not 0 < error <= limit:  # no error at all means that the kernels have stepped aside
            print(save())
            raise StrataError(f"{name}: the error is {error:.1e}, not above 0 and up to {limit:.1e}. Nothing is timed.")

    *eager, flex, compiled = llama_variants(sizes, device, dtype)
    small = release_variants(sizes, device, dtype)
    jobs = [(llama, llama_rows, eager, cell, _CELL_SECONDS) for cell in sizes.llama_cells]
    jobs += [(release, release_rows, small, cell, _CELL_SECONDS) for cell in sizes.release_cells]
    jobs.append((llama, llama_rows, [eager[0], flex, compiled], sizes.llama_cells[0], _COMPILE_SECONDS))
    for table, rows_of, variants, cell, needed in jobs:
        shape = "the release's shape" if table is release else "Llama's shape"
        label = f"{shape}{', compiled,' if variants[-1] is compiled else ''} at {cell[0]} tokens and batch {cell[1]}"
        print(label, file=sys.stderr, flush=True)
        try:
            if time.monotonic() + needed > deadline:
                notes.append(f"- Out of time: {label}.")
            else:
                table += rows_of(variants, cell, sizes)
        except torch.OutOfMemoryError:
            notes.append(f"- Out of memory: {label}.")
        settled_bytes(device)
        save()
    print(save())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, default=Path("gpu.md"), help="the Markdown file to write")
    parser.add_argument("--seconds", type=float, default=570, help="the time to stay within")
    parser.add_argument("--tiny", action="store_true", help="tiny models, to try the script itself")
    try:
        main(**vars(parser.parse_args()))
    except (StrataError, OSError) as error:
        sys.exit(str(error))
