"""Everything that waits for a GPU, in one command of under ten minutes. It needs 80 GB, no install and no network.

    python benchmarks/gpu_all.py --out gpu
    TRITON_INTERPRET=1 python benchmarks/gpu_all.py --out gpu --tiny    # a rehearsal, with no GPU

Each step is a process with its share of the time, and with its own log in `--out`. One that fails or runs out of time
does not stop the others, and what it leaves unused goes to those after it.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
KERNEL_TESTS = ["tests/kernels/test_gpu_kernels.py", "tests/kernels/test_paged_gpu.py"]
MODEL_TESTS = ["tests/kernels/test_gpu_hand_over.py", "tests/model/test_accelerator.py"]
_TO_END = 10  # seconds, in which a step writes its last lines


def steps(out: Path, tiny: bool) -> dict[str, tuple[float, list[str]]]:
    """By their names: each one's share of the time, and its command, in which {} stands for its seconds."""
    python, size = [sys.executable, "-u"], ["--tiny"] if tiny else []
    pytest = [*python, "-m", "pytest", "--verbose", "-p", "no:cacheprovider", *(["--collect-only"] if tiny else [])]
    sanitizer = [] if tiny else ["compute-sanitizer", "--error-exitcode", "1"]
    return {
        "tests": (0.17, [*pytest, *KERNEL_TESTS, *MODEL_TESTS]),
        "sanitizer": (0.08, [*sanitizer, *pytest, *KERNEL_TESTS]),
        "paged": (0.07, [*python, "benchmarks/gpu_paged.py", *size]),
        "shrink": (0.25, [*python, "benchmarks/gpu_shrink.py", *size]),
        "model": (0.43, [*python, "benchmarks/gpu.py", "--out", str(out / "model.md"), "--seconds", "{}", *size]),
    }


def run(command: list[str], seconds: float, log: Path, environment: dict[str, str]) -> str:
    words = [str(max(seconds - _TO_END, 0)) if word == "{}" else word for word in command]
    with log.open("w") as file:
        try:
            ended = subprocess.run(words, cwd=ROOT, env=environment, stdout=file, stderr=file, timeout=seconds)
        except subprocess.TimeoutExpired:
            return "out of time"
        except FileNotFoundError:
            return f"{words[0]} is not installed"
    return f"failed with status {ended.returncode}" if ended.returncode else "done"


def main(out: Path, seconds: float, tiny: bool, only: list[str] | None) -> int:
    out, deadline, outcomes = out.resolve(), time.monotonic() + seconds, []
    out.mkdir(parents=True, exist_ok=True)
    waiting = {name: step for name, step in steps(out, tiny).items() if not only or name in only}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "strata").symlink_to(ROOT)  # the checkout is the package, whatever its folder is called
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, [folder, os.getenv("PYTHONPATH")]))}
        for name, (share, command) in list(waiting.items()):
            start, shares = time.monotonic(), sum(share for share, _ in waiting.values())
            outcomes.append(run(command, (deadline - start) * share / shares, out / f"{name}.log", environment))
            print(f"{name}: {outcomes[-1]}, after {time.monotonic() - start:.0f} s", flush=True)
            del waiting[name]
    return int(any(outcome != "done" for outcome in outcomes))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, default=Path("gpu"), help="the folder for the logs and tables")
    parser.add_argument("--seconds", type=float, default=580, help="the time to stay within")
    parser.add_argument("--tiny", action="store_true", help="tiny models, and tests that are only collected")
    parser.add_argument("--only", nargs="+", choices=list(steps(Path(), False)), help="some of the steps")
    sys.exit(main(**vars(parser.parse_args())))
