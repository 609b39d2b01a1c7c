"""`strata profile`: choose the grid and the plans, and time them."""

import os
import platform
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from strata.configuration_strata import GLOBAL, LOCAL, StrataConfig, check_window
from strata.convert.formats import expand
from strata.convert.output import Destination, write_json
from strata.convert.plan import Plan, read_plan
from strata.convert.source import (
    Pretrained,
    Source,
    choose_context,
    load_converted,
    open_config,
    open_source,
    stock_twin,
)
from strata.defaults import DEFAULT_FRACTION
from strata.errors_strata import StrataError
from strata.eval.device import dtype_name, parse_device, parse_dtype, place
from strata.eval.report import environment
from strata.eval.speed import memory
from strata.eval.speed.profiler import Profiler
from strata.eval.speed.report import Grid, Profile
from strata.eval.speed.variants import DENSE, PLAIN, STOCK, Variant, make_variants
from strata.model_card.plots import draw_profile
from strata.modeling_strata import StrataForCausalLM
from strata.selection.select import local_head_count
from strata.workflows.compression_options import CompressionFlags
from strata.workflows.loading import check_at_least, check_seed, set_default_window


def _counts(flag: str, given: Iterable[int] | None, default: list[int]) -> list[int]:
    given = list(given or ())
    for value in given:
        check_at_least(flag, value, 1)
    return sorted(set(given or default))


def choose_grid(
    config: StrataConfig,
    prefixes: Sequence[int] | None,
    batches: Sequence[int] | None,
    new_tokens: int | None,
    repeats: int | None,
    quick: bool,
) -> Grid:
    """The default is the release's grid, scaled down for a model with fewer than 8192 positions."""
    check_at_least("--new-tokens", new_tokens, 2)
    check_at_least("--repeats", repeats, 1)
    context, limit = choose_context(config, None, "the model"), config.max_position_embeddings
    new_tokens = new_tokens or (8 if quick else 32)
    lengths = [context // 4] if quick else [context // 4, context // 2, context]
    default = [max(min(length, context - new_tokens), 1) for length in lengths]
    grid = Grid(
        prefixes=_counts("--prefix", prefixes, default),
        batches=_counts("--batch", batches, [1, 4] if quick else [1, 4, 8, 16]),
        new_tokens=new_tokens,
        repeats=repeats or (2 if quick else 3),
    )
    if grid.prefixes[-1] + new_tokens > limit:
        raise StrataError(
            f"A prefix of {grid.prefixes[-1]} and {new_tokens} new tokens are past the model's {limit} positions "
            "(max_position_embeddings). Lower --prefix or --new-tokens."
        )
    return grid


def _spread_evenly(config: StrataConfig, fraction: float) -> Plan:
    """Speed depends on how many heads are local, and hardly on which."""
    heads = config.num_hidden_layers * config.kv_heads
    count = local_head_count(fraction, heads)
    modes = [LOCAL if (head + 1) * count // heads > head * count // heads else GLOBAL for head in range(heads)]
    rows = [modes[first : first + config.kv_heads] for first in range(0, heads, config.kv_heads)]
    return replace(Plan.of(config), head_modes=rows)


def choose_plans(
    config: StrataConfig,
    files: Sequence[str | Path],
    fractions: Sequence[float],
    window: int | None,
    sinks: int | None,
    flags: CompressionFlags,
) -> tuple[dict[str, Plan], bool]:
    """The plans by name, and whether any was made up. With none asked for, the model's own, or else a made-up one."""
    named = [(Path(file).stem, read_plan(Path(file).expanduser(), config)) for file in files]
    if not files and not fractions:
        has_own = config.layout.has_local_heads or config.compression.is_lossy
        named, fractions = ([("plan", Plan.of(config))], []) if has_own else ([], [DEFAULT_FRACTION])
    for fraction in fractions:
        plan = _spread_evenly(config, fraction)
        named.append((f"Q{100 * fraction:g}", plan))
    plans: dict[str, Plan] = {}
    for stem, plan in named:
        name, number = stem, 1
        while name in (STOCK, PLAIN, DENSE, *plans):
            name = f"{stem} ({(number := number + 1)})"
        plan = plan.with_window(window, sinks)
        check_window(plan.local_window, plan.sink_tokens)
        plans[name] = flags.compressed(plan)
    return plans, bool(fractions)


def _open(model: str | Path, revision: str | None, random_weights: bool) -> tuple[Source, bool]:
    """The source, and whether it is only a config."""
    path = Path(expand(model))
    if path.is_file():
        return open_config(Pretrained(str(path), None, path)), True
    if path.suffix == ".json" and not path.exists():
        raise StrataError(f"The config file {model} does not exist.")
    if random_weights or (
        path.is_dir() and not any(file.suffix in (".safetensors", ".bin") for file in path.iterdir())
    ):
        return open_config(Pretrained.find(model, revision)), True
    return open_source(model, revision), False


def _random_model(source: Source, dtype: torch.dtype | None, seed: int) -> StrataForCausalLM:
    with torch.device("meta"):
        needed = StrataForCausalLM(source.config).num_parameters() * (dtype or torch.float32).itemsize
    if needed > (free := memory.free_bytes(torch.device("cpu"))):
        raise StrataError(
            f"The weights of {source.location} need {needed / 2**30:.1f} GiB, and {free / 2**30:.1f} are free. "
            "Use --dtype bfloat16, or fewer layers."
        )
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        return StrataForCausalLM._from_config(source.config, dtype=dtype or torch.float32).eval()


def _notes(variants: Sequence[Variant], is_random: bool, is_made_up: bool) -> Iterator[str]:
    names, last = [variant.name for variant in variants], variants[-1]
    if is_random:
        yield "The weights are random."
    if is_made_up:
        yield "A plan named Q and a share has its local heads spread evenly. It shows speed, and is not one to use."
    if STOCK not in names:
        yield "No stock transformers model has this architecture, so there is none to compare with."
    if PLAIN not in names:
        yield "The CPU kernels do not run on this device, in this dtype or with STRATA_KERNELS=0. All is plain torch."
    if any(variant.kv.sparse_v_threshold for variant in variants):
        yield "The prompts are random tokens, and what sparse V skips depends on the text. See `strata eval sparse-v`."
    if last.is_compiled:
        yield "The dense model and the plans use FlexAttention and compiled steps, which is what the kernel gain shows."
    if last.model.device.type == "cpu":
        yield "On a CPU, prefill is timed at batch 1, and that row is copied to fill the larger batches."


def _processor() -> str:
    with suppress(OSError):
        if found := re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE):
            return found[1]
    return platform.processor()


def _provenance(source: Source, model: StrataForCausalLM, **settings: Any) -> dict[str, Any]:
    provenance = environment(model.device)
    provenance["versions"]["numba"] = metadata.version("numba")
    provenance["hardware"] |= {"processor": _processor(), "instructions": torch.backends.cpu.get_cpu_capability()}
    return {"model": source.name, "commit": source.commit, "dtype": dtype_name(model.dtype), **settings, **provenance}


def _several(value: Any) -> list[Any]:
    return [] if value is None else [value] if isinstance(value, str | os.PathLike | int | float) else list(value)


def profile(
    model: str | Path,
    out: str | Path | None = None,
    *,
    plan: str | Path | Sequence[str | Path] | None = None,
    fraction: float | Sequence[float] | None = None,
    window: int | None = None,
    sinks: int | None = None,
    key_bits: int | None = None,
    value_bits: int | None = None,
    exact_window: int | None = None,
    sparse_v_threshold: float | None = None,
    prefix: int | Sequence[int] | None = None,
    batch: int | Sequence[int] | None = None,
    new_tokens: int | None = None,
    repeats: int | None = None,
    quick: bool = False,
    random_weights: bool = False,
    compile: bool = False,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
    seed: int = 0,
    revision: str | None = None,
    overwrite: bool = False,
    progress: bool = False,
) -> Profile:
    """Time prefill and decode under each plan, beside the same weights as our dense model and as a stock one.

    A plan with a low-bit cache or sparse V is timed without them too.
    `model` may also be a bare config, which gets random weights. `out` receives profile.json and the plots.
    """
    check_seed(seed)
    chosen_device, chosen_dtype, files = parse_device(device), parse_dtype(dtype), _several(plan)
    destination = None if out is None else Destination(out, overwrite, [model, *files])
    source, is_random = _open(model, revision, random_weights)
    set_default_window(source)
    grid = choose_grid(source.config, _several(prefix), _several(batch), new_tokens, repeats, quick)
    flags = CompressionFlags(
        key_bits=key_bits, value_bits=value_bits, exact_window=exact_window, sparse_v_threshold=sparse_v_threshold
    )
    plans, is_made_up = choose_plans(source.config, files, _several(fraction), window, sinks, flags)

    if is_random:
        ours = _random_model(source, chosen_dtype or parse_dtype(source.config.dtype), seed)
    else:
        ours = load_converted(source, chosen_dtype).model
    place(ours, chosen_device, chosen_dtype)
    stock = stock_twin(ours, source.model_type)
    variants = make_variants(ours, stock, plans, grid.prefixes[-1] + grid.new_tokens, compile)
    profiler, shapes = Profiler(variants, grid, seed), len(variants) * len(grid.prefixes) * len(grid.batches)
    limits = {"recompile_limit": 8 + shapes, "accumulated_recompile_limit": 256 + shapes}
    with torch._dynamo.config.patch(limits) if compile else nullcontext():
        profiler.run(progress)
    cells, skipped, bandwidth = profiler.results()
    if not cells:
        raise StrataError(f"No cell fits in memory. Of the first, {skipped[0].reason}. Lower --prefix or --batch.")

    result = Profile(
        grid=grid,
        variants={variant.name: variant.kv for variant in variants},
        bandwidth=bandwidth,
        cells=cells,
        skipped=skipped,
        notes=list(_notes(variants, is_random, is_made_up)),
        provenance=_provenance(source, ours, random_weights=is_random, compiled=compile, seed=seed),
    )
    if destination is not None:
        with destination.staged() as folder:
            write_json(folder / "profile.json", result.to_dict())
            draw_profile(result, folder)
    return result
