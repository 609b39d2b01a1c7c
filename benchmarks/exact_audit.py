"""How well the gradient estimate predicts real ablations, and how much faster it is on the same documents.

python benchmarks/exact_audit.py MODEL calibration.jsonl --pool 16 --pool-around 0.75 --triples 32
"""

import tempfile

import typer

from strata.convert.source import open_source
from strata.corpus import Data, WindowMaker
from strata.runtime.device import parse_device
from strata.runtime.runner import Runner
from strata.runtime.store import ResultCache
from strata.runtime.timing import seconds
from strata.selection.headquotient.ablate import Protocol, audit_exactly
from strata.selection.headquotient.fisher import estimate_fisher
from strata.workflows.loading import LoadedModel, choose_shape


def main(
    model: str, data: str, documents: int = 2, pool: int = 16, pool_around: float = 0.0, triples: int = 32
) -> None:
    source = open_source(model)
    shape = choose_shape(source)
    protocol = Protocol.of(shape.heads, pool, triples, pool_around)
    maker = WindowMaker(source.tokenizer, shape.context, source.config.vocab_size)
    windows = maker.take(Data(data), documents, documents, "--documents asks for more")
    dense = LoadedModel.load(source, shape, parse_device(None), None).dense
    dense.losses(windows[0].tokens)  # warms up
    with tempfile.TemporaryDirectory() as folder:
        runner = Runner(ResultCache(folder))  # through which the exact audit finds the estimate done
        estimated = seconds(lambda: estimate_fisher(dense, windows, runner))
        ablated = seconds(lambda: audit_exactly(dense, windows, protocol, runner))
        exact = audit_exactly(dense, windows, protocol, runner)  # from the store
    print(f"Pool: {' '.join(map(shape.name, exact.pool))}")
    print("| Fit | Rank correlation | Predicted over exact, median | Median error | Nine in ten within |")
    for name, fit in exact.fits.items():
        ranks = "none" if fit.correlation is None else f"{fit.correlation:.3f}"
        print(f"| {name} | {ranks} | {fit.ratio:.2f} | {fit.median_error:.1%} | {fit.error_90:.1%} |")
    sets = protocol.heads + protocol.pairs + protocol.triples
    print(f"Estimate {estimated:.1f} s, {sets} ablations {ablated:.0f} s: {ablated / estimated:.0f} times as long.")


if __name__ == "__main__":
    typer.run(main)
