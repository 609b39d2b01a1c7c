"""The job behind `strata modules`."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from strata.convert.folder import Destination, write_json
from strata.eval.progress import waiting
from strata.eval.runner import Runner
from strata.functional_modules.ablate import ablate_modules
from strata.functional_modules.cluster import REST, Partition, couplings, find_partition, members, scikit_learn
from strata.functional_modules.invariance import ACTIVATIONS, InvarianceAudit
from strata.functional_modules.measure import HEADS, NEURONS, Meter
from strata.functional_modules.report import MODULES_FILE, Modules, cohesion, recall_overlap
from strata.model_card.plots import draw_couplings, draw_module_map
from strata.selection.estimate import audit_recall
from strata.workflows.modules_inputs import Inputs, prepare_modules
from strata.workflows.modules_options import ModulesOptions
from strata.workflows.options import open_store


def _describe(inputs: Inputs, options: ModulesOptions, found: Partition, coupling: np.ndarray) -> Modules:
    atoms, facts = inputs.atoms, inputs.provenance
    return Modules(
        atoms=atoms.kind,
        layer=atoms.layers[0] if atoms.kind == NEURONS else options.layer,
        gate=atoms.gate,
        metric=options.metric,
        settings=options.settings,
        atom_count=len(atoms),
        documents=len(inputs.windows),
        context=inputs.subject.shape.context,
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
        head_modes=[list(row) for row in inputs.plan.head_modes] if atoms.kind == HEADS else None,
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
        yield "No weight scales this activation's output, so only the inverse factors were put in the weights."


def find_modules(model: str | Path, out: str | Path | None = None, **options: Any) -> Modules:
    """Find the heads or neurons of `model` that work together. The keywords are the fields of `ModulesOptions`.

    `out` receives modules.json and the pictures.

    Raises:
        StrataError: On bad input, or if scikit-learn is missing. `out` is not written then.
        VerificationError: If a transformation of the invariance audit moves the logits.
    """
    chosen = ModulesOptions(**options)
    scikit_learn()
    read = [model, chosen.data, chosen.causal_data, chosen.plan]
    destination = None if out is None else Destination(out, chosen.overwrite, read)
    runner, seed = Runner(open_store(chosen.store), progress=chosen.progress), chosen.seed
    inputs = prepare_modules(model, chosen)
    dense, atoms = inputs.subject.dense, inputs.atoms

    meter = Meter(dense, atoms, chosen.metric, inputs.windows, chosen.bootstraps, seed)
    grams = meter.measure(runner, f"Measuring {atoms.kind}")
    with waiting("Clustering", chosen.progress):
        found = find_partition(grams, chosen.settings, seed)
    coupling = couplings(grams.means[0], chosen.normalization)
    result = _describe(inputs, chosen, found, coupling)
    if chosen.invariance:
        rows = InvarianceAudit(meter, chosen.settings, found, chosen.progress).run(grams, *chosen.changes)
        result = replace(result, invariance=rows)
    if inputs.recall_probes:
        recall = audit_recall(dense, inputs.windows, inputs.subject.vocabulary, runner, inputs.recall_probes, seed)
        result = replace(result, recall=recall_overlap(recall, atoms, found))
    if inputs.held_out and found.modules:
        sets = found.modules, found.alive
        result = replace(
            result, causal=ablate_modules(dense, atoms, *sets, inputs.held_out, runner, chosen.random_sets, seed)
        )
    result = replace(result, notes=list(_notes(result, inputs)))

    if destination is not None:
        with destination.staged() as folder:
            write_json(folder / MODULES_FILE, result.to_dict())
            draw_couplings(result, coupling, found.modules, folder)
            draw_module_map(result, folder)
    return result
