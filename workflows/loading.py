"""What a job opens before the work: the device, the store, its output, its texts, and the model under its plan."""

import math
import os
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch

from strata.convert.output import Destination, FileDestination
from strata.convert.patterns import open_plan
from strata.convert.plan import backbone_sha256, read_plan, tensors_of, weights_sha256, with_window
from strata.convert.source import Converted, Source, load_converted, open_source
from strata.corpus import Data, DocumentSource, WindowMaker
from strata.corpus.chats import check_template_kwargs
from strata.errors_strata import StrataError
from strata.eval.pair import Pair
from strata.eval.report import Report, read_report
from strata.eval.tasks.planted import check_room, ordinary_tokens
from strata.plan_strata import Plan
from strata.runtime.device import parse_device, parse_dtype, place
from strata.runtime.processes import Processes
from strata.runtime.runner import Runner
from strata.runtime.scoring import StrataScorer
from strata.runtime.store import ResultCache, default_store
from strata.selection.shape import HeadIndex
from strata.workflows.options import (
    CompressionOptions,
    ConvertOptions,
    DataOptions,
    PatternOptions,
    RunOptions,
    TextOptions,
)

# Pretrained heads park spare attention on the first tokens, and go wrong when those are taken away.
DEFAULT_SINKS = 4

Output = TypeVar("Output", Destination, FileDestination)


def open_store(store: str | os.PathLike[str] | bool) -> ResultCache:
    """True stands for the default folder, and False keeps nothing."""
    return ResultCache((default_store() if store else None) if isinstance(store, bool) else store)


class Job(NamedTuple):
    """Where a job runs."""

    options: TextOptions
    runner: Runner
    device: torch.device
    dtype: torch.dtype | None  # None is the source's

    @classmethod
    def start(cls, options: TextOptions, distributed: bool = False) -> "Job":
        """With `distributed`, it shares its documents with the other processes of a `torchrun`."""
        check_template_kwargs(options.template_kwargs, "--template-kwargs")
        dtype, device = parse_dtype(options.dtype), parse_device(options.device)
        processes, device = Processes.join(device) if distributed else (Processes.alone(), device)
        return cls(options, Runner(open_store(options.store), processes, options.progress), device, dtype)

    @property
    def may_spread(self) -> bool:
        """Under `torchrun`, each process has one device."""
        return self.options.device in (None, "auto") and self.runner.processes.count == 1

    def claim(self, kind: type[Output], out: str | Path) -> Output:
        """Refuses now an output that could not be written at the end."""
        return kind(out, self.options.overwrite, self.options.inputs, self.runner.store.folder)

    def claim_if_asked(self, kind: type[Output], out: str | Path | None) -> Output | None:
        """Of several processes, only the first one writes."""
        return self.claim(kind, out) if out is not None and self.runner.processes.is_main else None


def text_of(options: DataOptions) -> Data:
    language_column = options.language_column if isinstance(options, TextOptions) else None
    reading = options.text_column, language_column, options.sample_by
    part = options.split, options.data_config, options.data_revision
    kwargs = check_template_kwargs(options.template_kwargs, "--template-kwargs")
    return Data(options.data, *reading, *part, options.streaming, kwargs, options.join)


def other_part(data: Data, source: DocumentSource, split: str | None, config: str | None) -> Data | None:
    """A job's second text. None shares out `data`. A split or config alone names another part of the same dataset."""
    if source is not None:
        return replace(data, source=source, split=split, config=config, revision=None, language_column=None)
    if split is None and config is None:
        return None
    return replace(data, split=split or data.split, config=config or data.config, language_column=None)


def default_plan(source: Source, context: int | None = None) -> Plan:
    """The source's, with the default window and sinks. A Strata source has its own, for its own context."""
    window = max(source.choose_context(context) // 8, 1)
    if not source.is_strata:
        return source.config.plan.with_fields(local_window=window, sink_tokens=DEFAULT_SINKS)
    return source.config.plan if context is None else source.config.plan.with_fields(local_window=window)


def choose_plan(
    source: Source, base: Plan, plan_file: str | Path | None, context: int | None = None, fraction: float | None = None
) -> Plan:
    """The plan in `plan_file`, or else `base`, the source's own. Other tools' patterns need `context` or `fraction`."""
    if plan_file is not None:
        return open_plan(Path(plan_file).expanduser(), base, source.choose_context(context), fraction)
    if source.is_strata and (inherited := source.find_file("plan.json")):
        # The config rules, but the record of which documents chose these heads must not get lost.
        stored = read_plan(inherited, base, with_calibration=False)
        return replace(base, selection=stored.selection) if stored.head_modes == base.head_modes else base
    return base


def _packs_default_bits(plan: Plan) -> bool:
    """Whether a head with no bits of its own keeps more than the exact window."""
    heads = zip(chain(*plan.heads), chain(*plan.fields.head_bits), strict=True)
    return any(not given and (head.window or math.inf) > (plan.exact_window or 0) for head, given in heads)


def compressed(plan: Plan, options: CompressionOptions) -> Plan:
    """`plan` with the settings that `options` gives. Bits take the place of its FP8, and FP8 that of its bits."""
    has_widths, dropped = (options.key_bits, options.value_bits) != (None, None), []
    if options.cache_dtype is not None:
        dropped = ["key_bits", "value_bits", "exact_window", "head_bits"]
    elif has_widths:
        dropped = ["cache_dtype"]
    plan = plan.with_fields(**dict.fromkeys(dropped) | options.compression)
    if plan.quantizer is None and options.exact_window is not None:
        raise StrataError("--exact-window applies only to a low-bit cache. Pass --key-bits or --value-bits.")
    if has_widths and plan.fields.head_bits and not _packs_default_bits(plan):
        raise StrataError(
            "Every head of this plan that keeps more than the exact window has bits of its own, so leave out "
            '--key-bits and --value-bits. To replace them, give a --plan with "key_bits" and no "head_bits".'
        )
    if options.compression:  # the folder's config then spells the defaults out
        key_bits, value_bits = plan.default_bits or (None, None)
        plan = plan.with_fields(key_bits=key_bits, value_bits=value_bits, exact_window=plan.exact_window)
    return plan if plan.quantizer else plan.with_fields(calibration=None)


def open_model(options: RunOptions | ConvertOptions) -> Source:
    return open_source(options.model, options.revision, options.hosted, options.tokenizer)


def open_planned(
    options: TextOptions, plan_file: str | Path | None = None, compression: CompressionOptions | None = None
) -> tuple[Source, Plan]:
    """A source, and the plan in `plan_file` or else its own. A Strata source keeps its window at any context."""
    source = open_model(options)
    base = default_plan(source, None if source.is_strata else options.context)
    fraction = options.fraction if isinstance(options, PatternOptions) else None
    plan = choose_plan(source, base, plan_file, options.context, fraction)
    return source, compressed(plan, compression or CompressionOptions())


def stored_report(source: Source) -> Report | None:
    """The report in a Strata source's folder."""
    path = source.find_file("report.json") if source.is_strata else None
    return read_report(path) if path else None


def inherited_sections(source: Source) -> dict[str, Any]:
    """How a Strata source's weights were imported, and its adapter trained. That holds for every copy of them."""
    report = stored_report(source)
    return {"imported": report.imported, "adapter": report.adapter} if report else {}


def training_hashes(source: Source) -> list[str] | None:
    """Of the documents or sentences that trained the source's adapter. None if its folder does not say."""
    report = stored_report(source)
    return report.adapter.document_hashes if report and report.adapter else None


def choose_shape(
    source: Source, context: int | None = None, window: int | None = None, sinks: int | None = None
) -> HeadIndex:
    """With this window and these sinks for every head. None stands for the default."""
    plan = with_window(default_plan(source, context).dense(), window, sinks)
    shape = HeadIndex.of(plan, source.choose_context(context))
    check_room(shape.context, plan.local_windows[0], plan.sinks)  # refuses now what recall would later
    return shape


def plan_in_shape(source: Source, shape: HeadIndex) -> Plan:
    """The source's plan, with the shape's window for every local head, and its sinks."""
    return source.config.plan.with_fields(
        local_window=shape.local_window, sink_tokens=shape.sink_tokens, head_windows=None
    )


def unaffected_tokens(plan: Plan, has_local_heads: bool) -> int:
    """How far a document must reach before its scores can show what the plan costs."""
    return plan.lag if plan.lag and not has_local_heads else max(plan.local_slots, plan.lag)


def cover_system_prompt(source: Source, shape: HeadIndex, maker: WindowMaker, data: Data, is_given: bool) -> HeadIndex:
    """Raise the sinks over a system prompt that the chats share, unless their number `is_given`. Says either."""
    if (tokens := maker.shared_prompt(data)) <= shape.sink_tokens:
        return shape
    shared = f"The chats share a system prompt in their first {tokens} tokens"
    if not is_given and tokens <= shape.context // 4:
        with suppress(StrataError):
            check_room(shape.context, shape.local_window, tokens)  # which needs room beside them
            maker.remark(f"{shared}, so local heads keep {tokens} sinks. --sinks sets another number.")
            return choose_shape(source, shape.context, shape.local_window, tokens)
    cause = "" if is_given else f", too many to keep unasked at a context of {shape.context}"
    maker.remark(f"{shared}{cause}. Local heads keep only {shape.sink_tokens}, and --sinks {tokens} would cover it.")
    return shape


@dataclass(frozen=True, eq=False)
class LoadedModel:
    source: Source
    shape: HeadIndex
    converted: Converted  # on its device, in the dtype that it is measured in
    stored_dtype: torch.dtype
    weights: str
    backbone: list[str]
    vocabulary: np.ndarray  # the ids for recall probes

    @classmethod
    def load(
        cls,
        source: Source,
        shape: HeadIndex,
        device: torch.device,
        dtype: torch.dtype | None,
        keeps_bfloat16: bool = False,
        may_spread: bool = False,
    ) -> "LoadedModel":
        vocabulary, converted = ordinary_tokens(source.tokenizer, source.config), load_converted(source, dtype, device)
        model = converted.model
        loaded = cls(
            source, shape, converted, model.dtype, weights_sha256(model), backbone_sha256(tensors_of(model)), vocabulary
        )
        place(model, device, dtype, keeps_bfloat16, may_spread)
        return loaded

    @property
    def dense(self) -> StrataScorer:
        """With the shape's window and sinks, for the heads that an audit makes local."""
        return StrataScorer(self.converted.model, self.shape.plan(), self.weights)

    def pair_under(self, plan: Plan) -> Pair:
        """The model under this plan, beside its dense self."""
        used = plan.used_documents
        return Pair.of(self.converted.model, plan=plan, weights=self.weights, selection_hashes=used)
