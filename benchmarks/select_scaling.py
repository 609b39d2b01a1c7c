"""CPU time and peak memory of the whole `strata select` command, on generated audits of large models.

    python benchmarks/select_scaling.py --layers 8 80 --fraction 0.25 0.75 --against ../older-checkout

`--against` names a folder that holds another checkout as `strata/`, which then runs on the same files.
"""

import argparse
import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

KV_HEADS = 64
SAMPLES = 1536  # blocks of positions, as in a default audit of eight documents
SHARED = 16  # directions in which many heads' errors add up or cancel


def write_audit(path: Path, layers: int) -> None:
    """Costs that span several powers of ten, and recall that rests on one head in thirty, some of them cheap."""
    heads, rng = layers * KV_HEADS, np.random.default_rng(0)
    effects = rng.normal(size=(heads, SAMPLES)) + rng.normal(size=(heads, SHARED)) @ rng.normal(
        scale=0.15, size=(SHARED, SAMPLES)
    )
    effects *= rng.lognormal(-6, 1, size=(heads, 1))
    parts = rng.exponential(size=heads) * (rng.random(heads) < 1 / 30) + rng.normal(scale=0.002, size=heads)
    fisher = effects @ effects.T / SAMPLES
    audit = {
        "format": "strata-audit",
        "version": 1,
        "shape": {"layers": layers, "kv_heads": KV_HEADS, "local_window": 1024, "sink_tokens": 4, "context": 8192},
        "audit_context": 4100,
        "documents": 8,
        "seed": 0,
        "weights_sha256": "",
        "backbone_sha256": [],
        "document_hashes": [],
        "provenance": {},
        "recall": {"probes": 8, "tokens": 1120, "reference": 1.0, "parts": (parts / parts.sum()).tolist()},
        "fisher": [[float(f"{value:.7g}") for value in row[: head + 1].tolist()] for head, row in enumerate(fisher)],
        "exact": None,
    }
    path.write_text(json.dumps(audit))


def measure(audit: Path, fraction: float, checkout: str | None) -> str:
    plan = audit.with_name("plan.json")
    command = [sys.executable, "-m", "strata", "select", audit, "--out", plan, "--overwrite", "--fraction", fraction]
    environment = os.environ | ({"PYTHONPATH": os.path.abspath(checkout)} if checkout else {})
    process = subprocess.Popen(list(map(str, command)), env=environment, cwd=audit.parent, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit("strata select failed.")
    chosen = json.loads(plan.read_text())["selection"]
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return (
        f"{usage.ru_utime + usage.ru_stime:.1f} s, {peak / 1e9:.2f} GB, "
        f"estimated KL {chosen['estimated_kl']:.6g}, recall {chosen['estimated_recall']}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--layers", type=int, nargs="+", default=[8, 80])
    parser.add_argument("--fraction", type=float, nargs="+", default=[0.25])
    parser.add_argument("--against")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        audit = Path(folder) / "audit.json"
        for layers in options.layers:
            # In a process of its own, since a child's peak memory starts from its parent's.
            writer = multiprocessing.Process(target=write_audit, args=(audit, layers))
            writer.start()
            writer.join()
            print(f"{layers * KV_HEADS} heads, a file of {audit.stat().st_size / 1e6:.0f} MB")
            for fraction in options.fraction:
                for checkout in (None, options.against) if options.against else (None,):
                    print(
                        f"  {fraction:.0%}, {checkout or 'this one'}: {measure(audit, fraction, checkout)}", flush=True
                    )


if __name__ == "__main__":
    main()
