"""How often the consensus recovers planted modules, and how often it finds some in pure noise.

python benchmarks/planted_modules.py
"""

import sys
from pathlib import Path

import numpy as np
import typer

from strata.functional_modules.cluster import Settings, compare_partitions, find_partition

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from helpers.planted import grams_of, planted_atoms, with_near_duplicates  # type: ignore[import-not-found]

SIZES = (24, 16, 12, 8)
# The modules' sizes, the atoms in none, the signal over the noise, and the near-duplicates.
CASES = {
    "4 modules of 8 to 24 atoms, cosine 0.5": (SIZES, 0, 1.0, 0),
    "The same, with 12 noisy near-duplicates": (SIZES, 0, 1.0, 12),
    "The same, also among 84 atoms of noise": (SIZES, 84, 1.0, 12),
    "4 modules at cosine 0.2, among 84 of noise": (SIZES, 84, 0.5, 0),
    "4 modules at cosine 0.2, with 12 near-duplicates": (SIZES, 0, 0.5, 12),
    "Pure noise, 24 atoms": ((), 24, 0.0, 0),
    "Pure noise, 144 atoms": ((), 144, 0.0, 0),
}
VARIANTS = {
    "Defaults": Settings(),
    "`--significance 1`": Settings(significance=1),
    "`--max-share 1`": Settings(max_share=1),
}


def main(seeds: int = 40, documents: int = 32) -> None:
    """Print the runs that came out exactly right: by default, with no test against noise, and with no size limit."""
    print(f"| Right, of {seeds} | {' | '.join(VARIANTS)} |\n|---|---|---|---|")
    for name, (sizes, loose, strength, duplicates) in CASES.items():
        right = np.zeros(len(VARIANTS), int)
        for seed in range(seeds):
            values, truth = planted_atoms(sizes, loose, strength, documents, seed=seed)
            if duplicates:
                values, truth = with_near_duplicates(values, truth, duplicates, seed=seed)
            grams = grams_of(values, seed=seed)
            for column, settings in enumerate(VARIANTS.values()):
                agreement = compare_partitions(truth, find_partition(grams, settings, seed).labels)
                right[column] += agreement.both_empty or bool(agreement.exact_recovery)
        print(f"| {name} | {' | '.join(map(str, right))} |", flush=True)


if __name__ == "__main__":
    typer.run(main)
