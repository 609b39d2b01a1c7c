"""What a job opens before the work: the device, the store, its output, its texts, and the model under its plan."""

import os
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch

from strata.configuration_strata import Compression, StrataConfig
from strata.convert.output import Destination, FileDestination
from strata.convert.patterns import open_plan
from strata.convert.plan import Plan, backbone_sha256, read_plan, tensors_of, weights_sha256
from strata.convert.source import Converted, Source, load_converted, open_source
from strata.corpus import Data, DocumentSource, WindowMaker
from strata.corpus.chats import check_template_kwargs
from strata.errors_strata import StrataError
from strata.eval.checks.recall import ProbeGrid, ordinary_tokens
from strata.eval.pair import Pair
from strata.eval.report import Report, read_report
from strata.runtime.device import parse_device, parse_dtype, place
from strata.runtime.processes import Processes
from strata.runtime.runner import Runner
from strata.runtime.scoring import StrataScorer
from strata.runtime.store import ResultCache, default_store
from strata.selection.shape import Shape
from strata.workflows.options import CompressionOptions, ConvertOptions, PatternOptions, RunOptions, TextOptions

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

    def claim(self, kind: type[Output], out: str | Path) -> Output:
        """Refuses now an output that could not be written at the end."""
        return kind(out, self.options.overwrite, self.options.inputs, self.runner.store.folder)

    def claim_if_asked(self, kind: type[Output], out: str | Path | None) -> Output | None:
        """Of several processes, only the first one writes."""
        return self.claim(kind, out) if out is not None and self.runner.processes.is_main else None


def text_of(options: TextOptions) -> Data:
    reading = options.text_column, options.language_column, options.sample_by
    part = options.split, options.data_config, options.data_revision
    kwargs = check_template_kwargs(options.template_kwargs, "--template-kwargs")
    return Data(options.data, *reading, *part, options.streaming, kwargs)


def other_part(data: Data, source: DocumentSource, split: str | None, config: str | None) -> Data | None:
    """A job's second text. None shares out `data`. A split or config alone names another part of the same dataset."""
    if source is not None:
        return replace(data, source=source, split=split, config=config, revision=None, language_column=None)
    if split is None and config is None:
        return None
    return replace(data, split=split or data.split, config=config or data.config, language_column=None)


def set_default_window(source: Source, context: int | None = None) -> None:
    """Put the default window and sinks in the source's config. A Strata source has its own, for its own context."""
    if not source.is_strata or context is not None:
        source.config.local_window = max(source.choose_context(context) // 8, 1)
    if not source.is_strata:
        source.config.sink_tokens = DEFAULT_SINKS


def choose_plan(
    source: Source, plan_file: str | Path | None, context: int | None = None, fraction: float | None = None
) -> Plan:
    """The plan in `plan_file`, or else the source's own. Other tools' patterns need `context` or `fraction`."""
    if plan_file is not None:
        return open_plan(Path(plan_file).expanduser(), source.config, source.choose_context(context), fraction)
    if source.is_strata and (inherited := source.find_file("plan.json")):
        # The config rules, but the record of which documents chose these heads must not get lost.
        stored, plan = read_plan(inherited, source.config, with_calibration=False), Plan.of(source.config)
        return Plan.of(source.config, stored.selection) if stored.head_modes == plan.head_modes else plan
    return Plan.of(source.config)


def compressed(plan: Plan, options: CompressionOptions) -> Plan:
    """`plan` with the settings that `options` gives. Bits take the place of its FP8, and FP8 that of its bits."""
    own, has_widths = plan.compression, (options.key_bits, options.value_bits) != (None, None)
    if options.cache_dtype is not None:
        own = Compression(sparse_v_threshold=own.sparse_v_threshold)
    elif has_widths:
        own = own._replace(cache_dtype=None)
    if not (chosen := own._replace(**options.compression)).is_quantized and options.exact_window is not None:
        raise StrataError("--exact-window applies only to a low-bit cache. Pass --key-bits or --value-bits.")
    if options.compression:
        plan = replace(plan, compression=chosen.resolved(plan.local_window))
    if has_widths and plan.head_bits:
        heads = zip(chain(*plan.head_bits), chain(*plan.packed_bits), strict=True)
        if not any(packed and not bits for bits, packed in heads):
            raise StrataError(
                "Every head of this plan that keeps more than the exact window has bits of its own, so leave out "
                '--key-bits and --value-bits. To replace them, give a --plan with "key_bits" and no "head_bits".'
            )
    return plan if plan.compression.is_quantized else replace(plan, calibration=None)


def open_model(options: RunOptions | ConvertOptions) -> Source:
    return open_source(options.model, options.revision, options.hosted, options.tokenizer)


def open_planned(
    options: TextOptions, plan_file: str | Path | None = None, compression: CompressionOptions | None = None
) -> tuple[Source, Plan]:
    """A source under `plan_file`, or else under its own plan. A Strata source keeps its window at any context."""
    source = open_model(options)
    if not source.is_strata:
        set_default_window(source, options.context)
    fraction = options.fraction if isinstance(options, PatternOptions) else None
    plan = compressed(choose_plan(source, plan_file, options.context, fraction), compression or CompressionOptions())
    plan.apply(source.config)
    return source, plan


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


def set_shape(source: Source, context: int | None = None, window: int | None = None, sinks: int | None = None) -> Shape:
    """Put this window and these sinks in the source's config, for every head. None stands for the default."""
    set_default_window(source, context)
    replace(Plan.of(source.config), head_windows=None).with_window(window, sinks).apply(source.config)
    shape = Shape.of(source.config, source.choose_context(context))
    ProbeGrid(shape.context, shape.local_window, shape.sink_tokens)  # refuses now what a recall probe would later
    return shape


def unaffected_tokens(config: StrataConfig, has_local_heads: bool) -> int:
    """How far a document must reach before its scores can show what the plan costs."""
    lag = config.layout.lag
    return lag if lag and not has_local_heads else max(config.layout.local_slots, lag)


def cover_system_prompt(
    source: Source, shape: Shape, maker: WindowMaker, data: Data, is_given: bool, block: int = 1
) -> Shape:
    """Raise the sinks over a system prompt that the chats share, unless their number `is_given`. Says either.

    They are raised to a multiple of `block`.
    """
    if (tokens := maker.shared_prompt(data)) <= shape.sink_tokens:
        return shape
    shared = f"The chats share a system prompt in their first {tokens} tokens"
    sinks = tokens + -tokens % block
    if not is_given and tokens <= shape.context // 4:
        with suppress(StrataError):
            ProbeGrid(shape.context, shape.local_window, sinks)  # which needs room beside them
            maker.remark(f"{shared}, so local heads keep {sinks} sinks. --sinks sets another number.")
            return set_shape(source, shape.context, shape.local_window, sinks)
    cause = "" if is_given else f", too many to keep unasked at a context of {shape.context}"
    maker.remark(f"{shared}{cause}. Local heads keep only {shape.sink_tokens}, and --sinks {sinks} would cover it.")
    return shape


@dataclass(frozen=True, eq=False)
class LoadedModel:
    source: Source
    shape: Shape
    converted: Converted  # on its device, in the dtype that it is measured in
    stored_dtype: torch.dtype
    weights: str
    backbone: list[str]
    vocabulary: np.ndarray  # the ids for recall probes

    @classmethod
    def load(cls, source: Source, shape: Shape, device: torch.device, dtype: torch.dtype | None) -> "LoadedModel":
        vocabulary, converted = ordinary_tokens(source.tokenizer, source.config), load_converted(source, dtype, device)
        model = converted.model
        subject = cls(
            source, shape, converted, model.dtype, weights_sha256(model), backbone_sha256(tensors_of(model)), vocabulary
        )
        place(model, device, dtype)
        return subject

    @property
    def dense(self) -> StrataScorer:
        return StrataScorer(self.converted.model, self.weights, dense=True)

    def pair_under(self, plan: Plan) -> Pair:
        """Give the model this plan whole, with its compression, and hold it against its dense self."""
        used = plan.selection.document_hashes if plan.selection else ()
        plan.apply(self.converted.model.config)
        return Pair.of(self.converted.model, weights=self.weights, selection_hashes=used)
