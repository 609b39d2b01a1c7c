"""`strata profile`: choose the grid and the plans, and time them."""

import platform
import re
from collections.abc import Iterator, Sequence
from contextlib import nullcontext, suppress
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from strata.backend_strata import BackendReport
from strata.configuration_strata import CALIBRATION_FILE, StrataConfig
from strata.convert.hub import expand
from strata.convert.output import Destination, write_json
from strata.convert.patterns import is_scores, open_plan
from strata.convert.plan import local_head_count, localizable_heads, with_window
from strata.convert.source import (
    Pretrained,
    Source,
    choose_context,
    load_converted,
    open_config,
    stock_twin,
)
from strata.defaults import DEFAULT_FRACTION
from strata.errors_strata import StrataError
from strata.eval.report import environment
from strata.eval.speed.plots import draw_profile
from strata.eval.speed.profiler import Profiler
from strata.eval.speed.report import Cell, Grid, Profile
from strata.eval.speed.variants import DENSE, PLAIN, STOCK, Variant, make_variants
from strata.modeling_strata import StrataForCausalLM
from strata.plan_strata import LOCAL, Plan
from strata.runtime import memory
from strata.runtime.device import dtype_name, parse_device, parse_dtype, place
from strata.runtime.runner import Runner
from strata.runtime.scoring import StrataScorer
from strata.terminal import printable
from strata.workflows.calibrating import calibrated, needs_calibration
from strata.workflows.loading import compressed, default_plan, open_model
from strata.workflows.option_types import check_product, several, takes
from strata.workflows.options import ProfileOptions

_MAX_PROMPT_TOKENS = 2**26  # of one batch
_MAX_TIMINGS = 100_000
_MAX_DECODING_STEPS = 100_000_000


def choose_grid(config: StrataConfig, options: ProfileOptions) -> Grid:
    """The default is the release's grid, scaled down for a model with fewer than 8192 positions."""
    context, limit = choose_context(config, None, "the model"), config.max_context
    quick = options.quick
    new_tokens = options.new_tokens or (8 if quick else 32)
    lengths = [context // 4] if quick else [context // 4, context // 2, context]
    default = [max(min(length, context - new_tokens), 1) for length in lengths]
    grid = Grid(
        prefixes=sorted(set(several(options.prefix) or default)),
        batches=sorted(set(several(options.batch) or ([1, 4] if quick else [1, 4, 8, 16]))),
        new_tokens=new_tokens,
        repeats=options.repeats or (2 if quick else 3),
    )
    if grid.prefixes[-1] + new_tokens > limit:
        raise StrataError(
            f"A prefix of {grid.prefixes[-1]} and {new_tokens} new tokens are past the model's {limit} positions. "
            "Lower --prefix or --new-tokens."
        )
    check_product(
        "The largest --batch times the largest --prefix", _MAX_PROMPT_TOKENS, grid.batches[-1], grid.prefixes[-1]
    )
    plans = max(len(several(options.plan)) + len(several(options.fraction)), 1)
    timings = plans * len(grid.prefixes) * len(grid.batches) * grid.repeats
    check_product("The plans times the cells of --prefix and --batch times --repeats", _MAX_TIMINGS, timings)
    check_product("The grid's timings times --new-tokens", _MAX_DECODING_STEPS, timings, new_tokens)
    return grid


def _spread_evenly(base: Plan, fraction: float) -> Plan:
    """Speed depends on how many heads are local, and hardly on which."""
    heads, modes = localizable_heads(base), base.dense().head_modes
    count = local_head_count(fraction, len(heads))
    for number, (layer, head) in enumerate(heads):
        if (number + 1) * count // len(heads) > number * count // len(heads):
            modes[layer][head] = LOCAL
    return base.with_modes(modes)


def choose_plans(base: Plan, options: ProfileOptions, context: int) -> tuple[dict[str, Plan], list[str], bool]:
    """The plans by name, those that need a calibration, and whether any was made up.

    With none asked for, it is the model's own, or else a made-up one.
    """
    files, fractions = [Path(file).expanduser() for file in several(options.plan)], several(options.fraction)
    named: list[tuple[str, Plan, Path | None]] = []
    scores = [file for file in files if fractions and is_scores(file)]
    for file in files:
        # A name goes into the plots, and matplotlib quotes in a warning any character that it cannot draw.
        stem = printable(file.stem)
        for share in fractions if file in scores else [None]:
            name = stem if share is None else f"{stem} Q{100 * share:g}"
            named.append((name, open_plan(file, base, context, share), file))
    if scores:
        fractions = []
    elif not files and not fractions:
        named, fractions = ([], [DEFAULT_FRACTION]) if base.is_dense else ([("plan", base, None)], [])
    named += [(f"Q{100 * fraction:g}", _spread_evenly(base, fraction), None) for fraction in fractions]
    plans: dict[str, Plan] = {}
    uncalibrated = []
    for stem, plan, plan_file in named:
        name, number = stem, 1
        while name in (STOCK, PLAIN, DENSE, *plans):
            number += 1
            name = f"{stem} ({number})"
        plans[name] = compressed(with_window(plan, options.window, options.sinks), options)
        if needs_calibration(plans[name], base, plan_file):
            uncalibrated.append(name)
    return plans, uncalibrated, bool(fractions)


def _open(options: ProfileOptions) -> tuple[Source, bool]:
    """The source, and whether it is only a config."""
    model, revision, random_weights = options.model, options.revision, options.random_weights
    if not isinstance(model, str | Path):
        return open_model(options), random_weights
    path = Path(expand(model))
    if path.is_file():
        return open_config(Pretrained(str(path), None, path), options.hosted), True
    if path.suffix == ".json" and not path.exists():
        raise StrataError(f"The config file {model} does not exist.")
    files = [file for file in path.iterdir() if file.name != CALIBRATION_FILE] if path.is_dir() else None
    if random_weights or (files is not None and not any(file.suffix in (".safetensors", ".bin") for file in files)):
        return open_config(Pretrained.find(model, revision), options.hosted), True
    return open_model(options), False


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


def _backend_notes(cells: Sequence[Cell]) -> Iterator[str]:
    """One for each backend and its reasons, with the variants and phases that it ran."""
    ran: dict[str, dict[str, dict[str, None]]] = {}
    for cell in cells:
        for phase, speed in (("prefill", cell.prefill), ("decode", cell.decode)):
            if speed is not None and speed.backend is not None and cell.variant != PLAIN:
                explained = str(BackendReport(**speed.backend))
                ran.setdefault(explained, {}).setdefault(cell.variant, {})[phase] = None
    for explained, variants in ran.items():
        backend, *reasons = explained.splitlines()
        runs = [f"{variant} ({' and '.join(phases)})" for variant, phases in variants.items()]
        yield ". ".join([f"{backend}, in {'; '.join(runs)}", *reasons]) + "."


def _notes(variants: Sequence[Variant], is_random: bool, is_made_up: bool) -> Iterator[str]:
    names, last = [variant.name for variant in variants], variants[-1]
    if is_random:
        yield "The weights are random."
    if is_made_up:
        yield "A plan named Q and a share has its local heads spread evenly. It shows speed, and is not one to use."
    if STOCK not in names:
        yield "No stock transformers model has this architecture, so there is none to compare with."
    if any(".experts." in name for name, _ in last.model.named_parameters()):
        yield "The bandwidth limit counts the weights of every expert, though a step reads only some."
    if last.model.config.has_recurrent_layers:
        yield "The cache's bytes are those of keys and values, without the states of recurrent layers."
    if any(variant.kv.cache_dtype for variant in variants):
        yield "An FP8 cache runs in plain torch, so its speed says nothing of a serving engine's."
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


@takes(ProfileOptions)
def profile(options: ProfileOptions) -> Profile:
    """Time prefill and decode under each plan, beside the same weights as our dense model and as a stock one.

    A plan with a low-bit cache or sparse V is timed without them too.
    `model` may also be a bare config, which gets random weights. `out` receives profile.json and the plots.
    """
    device, dtype, seed, compile = (
        parse_device(options.device),
        parse_dtype(options.dtype),
        options.seed,
        options.compile,
    )
    destination = None if options.out is None else Destination(options.out, options.overwrite, options.inputs)
    source, is_random = _open(options)
    grid = choose_grid(source.config, options)
    context = grid.prefixes[-1] + grid.new_tokens
    plans, uncalibrated, is_made_up = choose_plans(default_plan(source), options, context)

    if is_random:
        ours = _random_model(source, dtype or parse_dtype(source.config.dtype), seed)
    else:
        ours = load_converted(source, dtype, device).model
    place(ours, device, dtype)
    if uncalibrated:  # one calibration serves all, since speed hardly depends on its values
        scorer = StrataScorer(ours, plans[uncalibrated[0]])
        first, _ = calibrated(scorer, context, Runner(progress=options.progress), seed)
        for name in uncalibrated:
            plans[name] = plans[name].with_fields(calibration=first.calibration, key_centers=None)
    stock = stock_twin(ours, source.model_type)
    variants = make_variants(ours, stock, plans, context, compile)
    profiler, shapes = Profiler(variants, grid, seed), len(variants) * len(grid.prefixes) * len(grid.batches)
    limits = {"recompile_limit": 8 + shapes, "accumulated_recompile_limit": 256 + shapes}
    with torch._dynamo.config.patch(limits) if compile else nullcontext():
        profiler.run(options.progress)
    cells, skipped, bandwidth = profiler.results()
    if not cells:
        raise StrataError(f"No cell fits in memory. Of the first, {skipped[0].reason}. Lower --prefix or --batch.")

    result = Profile(
        grid=grid,
        variants={variant.name: variant.kv for variant in variants},
        bandwidth=bandwidth,
        cells=cells,
        skipped=skipped,
        notes=[*_backend_notes(cells), *_notes(variants, is_random, is_made_up)],
        provenance=_provenance(source, ours, random_weights=is_random, compiled=compile, seed=seed),
    )
    if destination is not None:
        with destination.staged() as folder:
            write_json(folder / "profile.json", result.to_dict())
            draw_profile(result, folder)
    return result
