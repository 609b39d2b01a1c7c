"""Verifying the release's own layout against what its description promises."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from strata.convert.formats import read_json
from strata.convert.hub import Files
from strata.convert.plan import count_modes, describe_counts
from strata.convert.release import layout, plans
from strata.convert.release.checkpoint import Checkpoint, open_checkpoint
from strata.convert.release.layout import hash_lists, read_hashes
from strata.convert.release.names import KeyMap
from strata.convert.release.plans import Grid
from strata.convert.tokenizer import read_sentencepiece
from strata.convert.verify import Findings, Verification
from strata.corpus import Data

_LOCALIZED = layout.LOCAL_HEADS + layout.GRAPH_HEADS


def _check_hashes(found: Findings) -> None:
    hashes, lists = [], []
    for name in hash_lists(found.files):
        if path := found.fetch("hashes", name):
            with found.reading("hashes", name):
                if listed := read_hashes(path):
                    hashes += [(file, digest) for file, digest in listed if file != name]
                    lists.append(name)
    if not lists:
        found.fail("hashes", "SHA256SUMS", "is missing, and no manifest or other list of hashes was found instead")
        return found.done("hashes", "none were checked")
    for name in {layout.EXPORT, layout.DENSE} - {name for name, _ in hashes}:
        found.fail("hashes", name, f"has no hash in {' or '.join(lists)}")
    return found.check_hashes(hashes, lists, all_listed=False)


def _open(found: Findings, name: str, key_map: KeyMap) -> Checkpoint | None:
    if not found.fetch("tensors", name):
        return None
    with found.reading("tensors", name):
        checkpoint = open_checkpoint(found.files, name, key_map)
        for problem in checkpoint.placement.problems:
            found.fail("tensors", name, problem)
        return checkpoint
    return None


def _check_assignment(found: Findings, export: Checkpoint | None) -> None:
    """From the plan and the export together, or from the plan alone if the export does not open."""
    config, modes = export and export.config, None
    if path := found.fetch("plan", layout.PLAN):
        with found.reading("plan", layout.PLAN):
            grid = Grid(layout.LAYERS, layout.HEADS)
            if config:
                modes = config.plan.head_modes
            else:
                modes = plans.agree(plans.statements(read_json(path), layout.PLAN, grid), grid)
    if modes is None:
        found.done("plan", "it cannot be read")
        return found.skip("modes", "they need the plan")
    found.heads = counts = count_modes(modes)
    local, graph, total = counts["local_heads"], counts["graph_heads"], sum(counts.values())
    if local + graph != _LOCALIZED:
        found.fail("plan", layout.PLAN, f"localizes {local + graph} heads, not {_LOCALIZED}")
    if (local, graph) != (layout.LOCAL_HEADS, layout.GRAPH_HEADS):
        wanted = f"{layout.LOCAL_HEADS}/{layout.GRAPH_HEADS}"
        found.fail("plan", layout.PLAN, f"splits them {local}/{graph} into LOCAL and LOCAL_GRAPH, not {wanted}")
    found.done("plan", f"{local + graph} localized heads, split {local}/{graph}")
    if not config:
        return found.skip("modes", "they need the export")
    if (len(modes), len(modes[0])) != (layout.LAYERS, layout.HEADS):
        found.fail("modes", layout.EXPORT, f"has {total} head modes, not {layout.LAYERS} layers of {layout.HEADS}")
    if export and not any(origin.startswith(layout.EXPORT) for origin in export.plan_origins):
        found.notes.append(f"No list of modes was found inside {layout.EXPORT}, so they are the plan's.")
    return found.done("modes", f"{total} exported: {describe_counts(counts)}")


def _check_bundle(found: Findings, vocab_size: int | None) -> None:
    detail = "it cannot be read"
    if path := found.fetch("bundle", layout.BUNDLE):
        with found.reading("bundle", layout.BUNDLE):
            rows = [(len(ids), ids.min(initial=0), ids.max(initial=0)) for ids in _rows(path)]
            widths = sorted({width for width, _, _ in rows})
            detail = f"{len(rows)} documents of {' or '.join(map(str, widths[:4]))} tokens"
            if (len(rows), widths) != (layout.DOCUMENTS, [layout.CONTEXT]):
                found.fail("bundle", layout.BUNDLE, f"has {detail}, not {layout.DOCUMENTS} of {layout.CONTEXT}")
            if vocab_size and any(low < 0 or high >= vocab_size for _, low, high in rows):
                found.fail("bundle", layout.BUNDLE, f"has ids outside the export's {vocab_size} embeddings")
    found.done("bundle", detail)


def _rows(path: Path) -> Iterator[np.ndarray]:
    return (np.asarray(document.content) for document in Data(path).documents())


def _check_tokenizer(found: Findings, vocab_size: int | None) -> None:
    detail = "it cannot be read"
    if path := found.fetch("tokenizer", layout.TOKENIZER):
        with found.reading("tokenizer", layout.TOKENIZER):
            pieces = read_sentencepiece(path, layout.CONTEXT).vocab_size
            detail = f"{pieces} pieces"
            if vocab_size and pieces > vocab_size:
                found.fail("tokenizer", layout.TOKENIZER, f"has {detail}, but the export {vocab_size} embeddings")
    found.done("tokenizer", detail)


def verify_release(files: Files, key_map: KeyMap) -> Verification:
    found = Findings(files)
    _check_hashes(found)
    export, _ = opened = [_open(found, name, key_map) for name in (layout.EXPORT, layout.DENSE)]
    counts = [f"{len(checkpoint.pickle.tensors)} in {checkpoint.name}" for checkpoint in opened if checkpoint]
    found.done("tensors", ", ".join(counts) or "no checkpoint opens")
    _check_assignment(found, export)
    vocab_size = export.config.vocab_size if export and export.config else None
    _check_bundle(found, vocab_size)
    _check_tokenizer(found, vocab_size)
    return found.result("release")
