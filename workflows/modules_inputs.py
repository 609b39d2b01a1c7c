"""Getting `strata modules` ready: the model, its atoms, and two sets of documents."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from strata.convert.hashes import check_plan_weights, tensors_of
from strata.convert.plan import Plan
from strata.corpus import Window, WindowMaker
from strata.errors_strata import StrataError
from strata.eval.device import dtype_name, parse_device, parse_dtype
from strata.eval.recall import ProbeGrid
from strata.eval.statistics import MIN_DOCUMENTS
from strata.functional_modules.measure import HEADS, NEURONS, Atoms
from strata.selection.audit import Shape
from strata.workflows.finishing import describe_source, provenance
from strata.workflows.modules_options import NEURON_CONTEXT, ModulesOptions
from strata.workflows.notes import describe_documents, text_notes
from strata.workflows.options import open_planned, other_part
from strata.workflows.subject import Subject

_RESAMPLING = f"resampling needs {MIN_DOCUMENTS}"
_CAUSAL = f"the causal check needs {MIN_DOCUMENTS} others (--causal-documents 0 leaves it out)"
_SCRATCH_MATRICES = 8


class Inputs(NamedTuple):
    subject: Subject
    atoms: Atoms
    plan: Plan
    windows: Sequence[Window]
    held_out: Sequence[Window]  # for the causal check
    recall_probes: int
    notes: list[str]
    provenance: dict[str, Any]


def _check_memory(atoms: int, options: ModulesOptions) -> None:
    """The invariance audit holds three sets of Gram matrices at a time."""
    matrices = (options.bootstraps + 3) * (3 if options.invariance else 1) + _SCRATCH_MATRICES
    if (needed := 4 * matrices * atoms**2) > (free := psutil.virtual_memory().available):
        raise StrataError(
            f"The Gram matrices of {atoms:,} atoms need {needed / 1e9:.1f} GB, and {free / 1e9:.1f} GB are free. Lower "
            f"--bootstraps{', or leave out --invariance' if options.invariance else ''}."
        )


def _take_texts(maker: WindowMaker, options: ModulesOptions) -> tuple[Sequence[Window], Sequence[Window]]:
    """The first documents find the modules, as they do an audit. A short supply is shared in proportion."""
    finding, causal = options.documents, options.causal_documents
    if other := other_part(options.text, options.causal_data, None, None):
        windows = maker.take(options.text, finding, MIN_DOCUMENTS, _RESAMPLING)
        return windows, maker.take(other, causal, MIN_DOCUMENTS, _CAUSAL)
    if not causal:
        return maker.take(options.text, finding, MIN_DOCUMENTS, _RESAMPLING), []
    pool = maker.take(options.text, finding + causal, 2 * MIN_DOCUMENTS, f"{_RESAMPLING} and {_CAUSAL}")
    share = min(max(len(pool) * finding // (finding + causal), MIN_DOCUMENTS), len(pool) - MIN_DOCUMENTS)
    return pool[:share], pool[share:]


def prepare_modules(model: str | Path, options: ModulesOptions) -> Inputs:
    """The weights come last, since most mistakes show without them."""
    dtype, device = parse_dtype(options.dtype), parse_device(options.device)
    source, plan = open_planned(model, options.revision, options.context, options.plan)
    plan, config = plan.with_window(options.window, options.sinks), source.config
    plan.apply(config)
    context = source.choose_context(options.context)
    if options.atoms == NEURONS and options.context is None:
        context = min(context, NEURON_CONTEXT)
    atoms = Atoms.of(config, options.atoms, options.chosen_gate, options.layer)
    if context < atoms.first + 2:
        raise StrataError(
            f"A context of {context} leaves nothing to measure: gates act only from position {atoms.first} on. Raise "
            "--context, or lower --window or --sinks."
        )
    # A head's part in recall is its share among all heads, so one layer's say nothing.
    probes = options.recall_probes if options.atoms == HEADS and options.layer is None else 0
    if probes:
        ProbeGrid(context, config.local_window, config.sink_tokens)  # refuses now what the probes would at the end
    _check_memory(len(atoms), options)
    maker = WindowMaker(source.tokenizer, context, config.vocab_size)
    windows, held_out = _take_texts(maker, options)
    subject = Subject.load(source, Shape.of(config, context), device, dtype)
    loaded = subject.converted.model
    check_plan_weights(options.plan, plan.selection, subject.weights, tensors_of(loaded))

    counts = {"find modules": (len(windows), options.documents), "ablate": (len(held_out), options.causal_documents)}
    notes = text_notes(options.text, maker, counts)
    if options.data is None:  # in place of the note on a verdict, since there is none
        notes[0] = f"These modules speak only for {options.text.name}. Give your own text with --data."
    causal_text = other_part(options.text, options.causal_data, None, None) or options.text
    facts = provenance(describe_source(source), subject.weights, plan, device) | {
        "seed": options.seed,
        "dtype": dtype_name(loaded.dtype),
        "local_window": config.local_window,
        "sink_tokens": config.sink_tokens,
        "data": {
            "modules": describe_documents(options.text, windows),
            "causal": describe_documents(causal_text, held_out),
        },
    }
    return Inputs(subject, atoms, plan, windows, held_out, probes, notes, facts)
