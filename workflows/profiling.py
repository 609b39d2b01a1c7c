"""`strata profile` as a function."""

import os
import platform
import re
from collections.abc import Iterator, Sequence
from contextlib import nullcontext, suppress
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from strata.convert.files import expand
from strata.convert.folder import Destination, write_json
from strata.convert.source import Pretrained, Source, load_converted, open_config, open_source, stock_twin
from strata.errors_strata import StrataError
from strata.eval.device import dtype_name, parse_device, parse_dtype, place
from strata.eval.report import environment
from strata.eval.speed import memory
from strata.eval.speed.profiler import Profiler
from strata.eval.speed.report import Profile
from strata.eval.speed.variants import PLAIN, STOCK, Variant, make_variants
from strata.model_card.plots import draw_profile
from strata.modeling_strata import StrataForCausalLM
from strata.workflows.compression_options import CompressionFlags
from strata.workflows.options import check_seed, set_default_window
from strata.workflows.profile_options import choose_grid, choose_plans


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
