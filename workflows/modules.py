"""`strata modules`: find the heads or neurons that work together."""

from collections.abc import Iterator, Sequence
from dataclasses import fields, replace
from typing import Any, NamedTuple

import numpy as np
import psutil

from strata.convert.output import Destination, write_json
from strata.convert.plan import check_plan_weights, tensors_of, with_window
from strata.corpus import Window, WindowMaker
from strata.defaults import MIN_DOCUMENTS
from strata.errors_strata import StrataError
from strata.eval.tasks.planted import check_room
from strata.functional_modules.ablate import ablate_modules
from strata.functional_modules.atoms import HEADS, NEURONS, Atoms
from strata.functional_modules.cluster import (
    REST,
    Partition,
    Settings,
    couplings,
    find_partition,
    members,
    scikit_learn,
)
from strata.functional_modules.invariance import ACTIVATIONS, InvarianceAudit, check_changeable
from strata.functional_modules.measure import Meter
from strata.functional_modules.plots import draw_couplings, draw_module_map
from strata.functional_modules.report import MODULES_FILE, Modules, cohesion, recall_overlap
from strata.plan_strata import Plan
from strata.runtime.device import dtype_name
from strata.runtime.progress import waiting
from strata.selection.headquotient.fisher import audit_recall
from strata.selection.shape import HeadIndex
from strata.workflows.loading import Job, LoadedModel, open_planned, other_part, text_of
from strata.workflows.option_types import takes
from strata.workflows.options import NEURON_CONTEXT, ModulesOptions
from strata.workflows.reporting import describe_documents, describe_source, provenance, text_notes

_RESAMPLING = f"resampling needs {MIN_DOCUMENTS}"
_CAUSAL = f"the causal check needs {MIN_DOCUMENTS} others (--causal-documents 0 leaves it out)"
_SCRATCH_MATRICES = 8


class Inputs(NamedTuple):
    loaded: LoadedModel
    atoms: Atoms
    plan: Plan
    windows: Sequence[Window]
    held_out: Sequence[Window]  # for the causal check
    recall_probes: int
    notes: list[str]
    provenance: dict[str, Any]


def _settings(options: ModulesOptions) -> Settings:
    return Settings(**{field.name: getattr(options, field.name) for field in fields(Settings)})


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
    text, finding, causal = text_of(options), options.documents, options.causal_documents
    if other := other_part(text, options.causal_data, None, None):
        windows = maker.take(text, finding, MIN_DOCUMENTS, _RESAMPLING)
        return windows, maker.take(other, causal, MIN_DOCUMENTS, _CAUSAL)
    if not causal:
        return maker.take(text, finding, MIN_DOCUMENTS, _RESAMPLING), []
    pool = maker.take(text, finding + causal, 2 * MIN_DOCUMENTS, f"{_RESAMPLING} and {_CAUSAL}")
    share = min(max(len(pool) * finding // (finding + causal), MIN_DOCUMENTS), len(pool) - MIN_DOCUMENTS)
    return pool[:share], pool[share:]


def _prepare(options: ModulesOptions, job: Job) -> Inputs:
    """The weights come last, since most mistakes show without them."""
    dtype, device, text = job.dtype, job.device, text_of(options)
    source, plan = open_planned(options, options.plan)
    plan, config = with_window(plan, options.window, options.sinks), source.config
    context = source.choose_context(options.context)
    if options.atoms == NEURONS and options.context is None:
        context = min(context, NEURON_CONTEXT)
    atoms = Atoms.of(config, plan, options.atoms, options.chosen_gate, options.layer)
    if context < atoms.first + 2:
        raise StrataError(
            f"A context of {context} leaves nothing to measure: gates act only from position {atoms.first} on. Raise "
            "--context, or lower --window or --sinks."
        )
    # A head's part in recall is its share among all heads, so one layer's say nothing.
    probes = options.recall_probes if options.atoms == HEADS and options.layer is None else 0
    if not (shape := HeadIndex.of(plan, context)).heads:
        probes = 0
    if probes:
        check_room(context, plan.local_window, plan.sinks)  # refuses now what the probes would at the end
    _check_memory(len(atoms), options)
    maker = WindowMaker(source.tokenizer, context, config.vocab_size)
    windows, held_out = _take_texts(maker, options)
    loaded = LoadedModel.load(source, shape, device, dtype)
    network = loaded.converted.model
    check_plan_weights(options.plan, plan.selection, loaded.weights, tensors_of(network))
    atoms = atoms.located(network)
    _check_memory(len(atoms), options)
    if options.invariance:
        check_changeable(network, atoms)

    counts = {"find modules": (len(windows), options.documents), "ablate": (len(held_out), options.causal_documents)}
    notes = text_notes(text, maker, counts)
    if options.data is None:  # in place of the note on a verdict, since there is none
        notes[0] = f"These modules speak only for {text.name}. Give your own text with --data."
    causal_text = other_part(text, options.causal_data, None, None) or text
    facts = provenance(describe_source(source), loaded.weights, plan, device) | {
        "seed": options.seed,
        "dtype": dtype_name(network.dtype),
        "local_window": plan.local_window,
        "sink_tokens": plan.sinks,
        "data": {
            "modules": describe_documents(text, windows),
            "causal": describe_documents(causal_text, held_out),
        },
    }
    return Inputs(loaded, atoms, plan, windows, held_out, probes, notes, facts)


def _describe(inputs: Inputs, options: ModulesOptions, found: Partition, coupling: np.ndarray) -> Modules:
    atoms, facts = inputs.atoms, inputs.provenance
    return Modules(
        atoms=atoms.kind,
        layer=atoms.layers[0] if atoms.kind == NEURONS else options.layer,
        gate=atoms.gate,
        metric=options.metric,
        settings=_settings(options),
        atom_count=len(atoms),
        documents=len(inputs.windows),
        context=inputs.loaded.shape.context,
        clusters=found.clusters,
        eigenvalues=found.eigenvalues,
        modules=[atoms.names(module) for module in found.modules],
        cohesion=[cohesion(coupling, module) for module in found.modules],
        coverage=float((found.labels != REST).mean()),
        rest=int((found.labels == REST).sum()),
        dead=atoms.names(np.flatnonzero(found.units == REST)),
        merged=[atoms.names(group) for group in members(found.units) if len(group) > 1],
        noise=atoms.names(np.flatnonzero(found.noise)),
        notes=inputs.notes,
        provenance=facts | {"versions": facts["versions"] | {"scikit-learn": scikit_learn().__version__}},
        head_modes=inputs.plan.head_modes if atoms.kind == HEADS else None,
    )


def _notes(result: Modules, inputs: Inputs) -> Iterator[str]:
    yield from result.notes
    if not result.clusters:
        yield "Fewer than three distinct atoms are alive, so nothing was clustered."
    if inputs.recall_probes and result.recall is None:
        yield "The model has no recall to lose, so no heads that recall are named."
    rows = result.invariance or []
    if empty := [row.transformation for row in rows if row.both_empty]:
        yield f"There was no module before or after {', '.join(empty)}. That is no evidence of invariance."
    if any(row.applied_to == ACTIVATIONS for row in rows):
        yield "No weight alone scales these atoms' coefficients, so only the inverse factors were put in the weights."


@takes(ModulesOptions)
def find_modules(options: ModulesOptions) -> Modules:
    """Find the heads or neurons of `model` that work together.

    `out` receives modules.json and the pictures.

    Raises:
        StrataError: On bad input, or if scikit-learn is missing. `out` is not written then.
        VerificationError: If a transformation of the invariance audit moves the logits.
    """
    scikit_learn()
    job = Job.start(options)
    destination = job.claim_if_asked(Destination, options.out)
    inputs, runner, settings, seed = _prepare(options, job), job.runner, _settings(options), options.seed
    dense, atoms = inputs.loaded.dense, inputs.atoms

    meter = Meter(dense, atoms, options.metric, inputs.windows, options.bootstraps, seed)
    grams = meter.measure(runner, f"Measuring {atoms.kind}")
    with waiting("Clustering", options.progress):
        found = find_partition(grams, settings, seed)
    coupling = couplings(grams.means[0], options.normalization)
    result = _describe(inputs, options, found, coupling)
    if options.invariance:
        rows = InvarianceAudit(meter, settings, found, options.progress).run(grams, *options.changes)
        result = replace(result, invariance=rows)
    if inputs.recall_probes:
        recall = audit_recall(dense, inputs.windows, inputs.loaded.vocabulary, runner, inputs.recall_probes, seed)
        result = replace(result, recall=recall_overlap(recall, inputs.loaded.shape, atoms, found))
    if inputs.held_out and found.modules:
        sets = found.modules, found.alive
        result = replace(
            result, causal=ablate_modules(dense, atoms, *sets, inputs.held_out, runner, options.random_sets, seed)
        )
    result = replace(result, notes=list(_notes(result, inputs)))

    if destination is not None:
        with destination.staged() as folder:
            write_json(folder / MODULES_FILE, result.to_dict())
            draw_couplings(result, coupling, found.modules, folder)
            draw_module_map(result, folder)
    return result
