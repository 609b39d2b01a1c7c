"""In words: how the release was imported, and how the import compares with its frozen figures."""

from strata.convert.fast_tokenizer import FAST_FOLDER, FastForm
from strata.convert.release.comparison import Comparison
from strata.convert.release.importer import ImportResult
from strata.eval.perplexity import PerplexityResult
from strata.eval.release import ReleaseResult

Rows = list[tuple[str, str]]

_SHOWN = 4


def _some(items: list[str]) -> str:
    more = f", and {len(items) - _SHOWN} more in report.json" if len(items) > _SHOWN else ""
    return ", ".join(items[:_SHOWN]) + more


def _comparison(result: Comparison) -> Rows:
    rows = [("Dense", f"{result.equal} of {result.tensors} tensors equal the dense checkpoint's")]
    differences = sorted(result.differences, key=lambda row: -(row.relative or float("inf")))
    if differences:
        sizes = ["has no counterpart" if row.largest is None else f"by up to {row.largest:.3g}" for row in differences]
        rows.append(
            ("Differing", _some([f"{row.tensor} {size}" for row, size in zip(differences, sizes, strict=True)]))
        )
    if result.reordered:
        rows.append(("Reordered", f"heads put back in the dense order: {_some(result.reordered)}"))
    return rows


def _fast(form: FastForm) -> str:
    if not form.offered:
        return f"no fast form, since it gave other ids on {form.disagreements} of {form.texts:,} test texts"
    but = f", but not on {' or '.join(form.differs_on)}" if form.differs_on else ""
    return f"the fast form in {FAST_FOLDER}/ gave the same ids on {form.texts:,} test texts{but}"


def import_rows(result: ImportResult) -> Rows:
    vouched = f"its hash is the one in {result.hash_list}" if result.hash_list else "no listed hash was found for it"
    rows = [("Imported", f"{result.tensors} tensors of {result.checkpoint}; {vouched}")]
    for reason in dict.fromkeys(row.to for row in result.left_out):
        rows.append(("Left out", f"{_some([row.name for row in result.left_out if row.to == reason])} ({reason})"))
    if result.comparison:
        rows += _comparison(result.comparison)
    if result.fast_tokenizer:
        rows.append(("Tokenizer", f"exactly sentencepiece's ids; {_fast(result.fast_tokenizer)}"))
    return rows + [("Assumed", assumption) for assumption in result.assumptions]


def release_rows(result: ReleaseResult, ours: PerplexityResult) -> Rows:
    frozen = result.frozen
    interval = "{:.6f} to {:.6f}".format
    status = {
        None: "not compared, since they are for all 470 whole windows under the Q25 plan",
        True: "our ratio lies in their interval",
        False: "our ratio lies OUTSIDE their interval",
    }[result.matches_frozen]
    recorded = f"; the release records {result.recorded_perplexity:.3f}" if result.recorded_perplexity else ""
    return [
        ("Ours", f"ratio {ours.ratio:.6f}, {interval(*ours.interval)}, second half {ours.second_half_ratio:.6f}"),
        (
            "Frozen",
            f"ratio {frozen.ratio:.6f}, {interval(*frozen.interval)}, second half {frozen.second_half_ratio:.6f}",
        ),
        ("Agreement", f"the frozen figures are the release's authors'; {status}"),
        (
            "Absolute",
            f"dense perplexity {ours.reference:.3f}, which must be below {result.ceiling:.3f} "
            f"({result.ceiling_from}){recorded}",
        ),
    ]
