"""What `strata profile` times: its grid and its plans."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from strata.configuration_strata import GLOBAL, LOCAL, StrataConfig, check_window
from strata.convert.plan import Plan, read_plan
from strata.convert.source import choose_context
from strata.errors_strata import StrataError
from strata.eval.speed.report import Grid
from strata.eval.speed.variants import DENSE, PLAIN, STOCK
from strata.selection.select import DEFAULT_FRACTION, local_head_count
from strata.workflows.compression_options import CompressionFlags
from strata.workflows.options import check_at_least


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
