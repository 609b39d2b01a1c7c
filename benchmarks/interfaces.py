"""What users call, on a small and a large input: a shrunk folder beside its source in stock transformers.

    python benchmarks/interfaces.py HuggingFaceTB/SmolLM2-135M small --only plain --only chat

Prompts are random tokens. The contenders take turns, and a ratio is taken within a round. `plain` is the route of a
user who has not installed Strata. `int8` needs torchao, and `serve` the extra of that name.
"""

import copy
import json
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import count
from pathlib import Path
from typing import Any

import torch
import typer
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig, pipeline

import strata
from strata.eval.kv_size import kv_size
from strata.eval.speed.profiler import time_decode, time_prefill
from strata.eval.speed.variants import PLAIN, STOCK, Variant
from strata.runtime.timing import Spread, seconds, take_turns

NEW_TOKENS, BATCH, TURN = 32, 4, 40
Row = tuple[str, dict[str, Callable[[], float]]]  # a label, and what gives the seconds of the baseline and of ours


def load(location: str | Path, dtype: str = "auto") -> Any:
    model = AutoModelForCausalLM.from_pretrained(location, dtype=dtype)
    model.generation_config = GenerationConfig(max_new_tokens=NEW_TOKENS, pad_token_id=0)  # no end token
    return model


def timed(baseline: Callable[[], object], ours: Callable[[], object]) -> dict[str, Callable[[], float]]:
    return {"baseline": partial(seconds, baseline), "ours": partial(seconds, ours)}


@dataclass
class Bench:
    """Each method gives the rows for prompts of so many tokens."""

    source: str
    folder: Path
    scratch: Path
    dtype: str

    @cached_property
    def models(self) -> list[Any]:
        return [load(self.source, self.dtype), load(self.folder, self.dtype)]

    def ids(self, tokens: int, rows: int = 1) -> torch.Tensor:
        generator = torch.Generator().manual_seed(tokens)
        return torch.randint(100, self.models[0].config.vocab_size, (rows, tokens), generator=generator)

    def text(self, tokens: int) -> str:
        tokenizer = AutoTokenizer.from_pretrained(self.source)
        return str(tokenizer.decode(tokenizer(tokenizer.decode(self.ids(tokens)[0])).input_ids[: tokens - 48]))

    def _phases(self, label: str, model: Any, tokens: int, name: str = "ours") -> Iterator[Row]:
        size, prompted = kv_size(model.config, model.config.plan, tokens, model.dtype), dict[str, Any]()
        variants = {"baseline": Variant(STOCK, self.models[0], None, size)}
        variants["ours"] = Variant(name, model, model.config.plan, size)

        def prefill(side: str) -> float:
            speed, prompted[side] = time_prefill(variants[side], self.ids(tokens), NEW_TOKENS)
            return tokens / speed

        def decode(side: str) -> float:
            return NEW_TOKENS / time_decode(variants[side], prompted[side].repeated(1), NEW_TOKENS)

        for variant in variants.values():  # which compiles the kernels
            time_decode(variant, time_prefill(variant, self.ids(48), 2)[1], 2)
        yield f"{label}: prefill", {side: partial(prefill, side) for side in variants}
        yield f"{label}: decoding", {side: partial(decode, side) for side in variants}

    def plain(self, tokens: int) -> Iterator[Row]:
        return self._phases("Plain torch", self.models[1], tokens, PLAIN)

    def kernels(self, tokens: int) -> Iterator[Row]:
        return self._phases("On the kernels", self.models[1], tokens)

    def hosted(self, tokens: int) -> Iterator[Row]:
        if not (out := self.scratch / "hosted").exists():
            strata.convert_model(self.source, out, plan=self.folder / "plan.json", hosted=True)
        return self._phases("Hosted", load(out, self.dtype), tokens)

    def int8(self, tokens: int) -> Iterator[Row]:
        from torchao.quantization import Int8WeightOnlyConfig, quantize_

        quantize_(model := load(self.folder, self.dtype), Int8WeightOnlyConfig(set_inductor_config=False))
        return self._phases("int8 weights", model, tokens)

    def pipeline(self, tokens: int) -> Iterator[Row]:
        tokenizer, text = AutoTokenizer.from_pretrained(self.source), self.text(tokens)
        pipes = [pipeline("text-generation", model=model, tokenizer=tokenizer) for model in self.models]
        settings = {"max_new_tokens": NEW_TOKENS, "min_new_tokens": NEW_TOKENS, "do_sample": False}
        yield "`pipeline`", timed(*(partial(pipe, text, **settings) for pipe in pipes))

    def batch(self, tokens: int) -> Iterator[Row]:
        """The rows hold about `tokens` together."""
        width = 2 * tokens // BATCH
        mask = (torch.arange(width) >= torch.arange(BATCH)[:, None] * width // BATCH).long()
        calls = (partial(model.generate, self.ids(width, BATCH), attention_mask=mask) for model in self.models)
        yield f"A padded batch of {BATCH}", timed(*calls)

    def chat(self, tokens: int) -> Iterator[Row]:
        ids = self.ids(tokens)
        outputs = [model.generate(ids[:, : -TURN - NEW_TOKENS], return_dict_in_generate=True) for model in self.models]

        def later_turn(model: Any, output: Any) -> float:
            kept, text = copy.deepcopy(output.past_key_values), torch.cat([output.sequences, ids[:, -TURN:]], dim=1)
            return seconds(partial(model.generate, text, past_key_values=kept))

        sides = zip(("baseline", "ours"), self.models, outputs, strict=True)
        yield "A later turn", {side: partial(later_turn, model, output) for side, model, output in sides}
        generate, kept = partial(self.models[1].generate, ids), self.models[1].new_cache()
        assert torch.equal(generate(cache=kept), generate(cache=kept)), "Regenerating gave other tokens."
        first_token = partial(generate, max_new_tokens=1)
        yield "Regenerating, over reading anew", timed(first_token, partial(first_token, cache=kept))

    def serve(self, tokens: int) -> Iterator[Row]:
        with ExitStack() as servers:
            asks = [
                servers.enter_context(serving(str(location), self.dtype)) for location in (self.source, self.folder)
            ]
            yield "`transformers serve`", timed(*(partial(ask, self.text(tokens)) for ask in asks))

    def files(self, tokens: int) -> Iterator[Row]:
        """The baseline loads the source, and saves it where ours writes weights."""
        names, stock = (self.scratch / f"out-{number}" for number in count()), partial(load, self.source)
        yield "Loading", timed(stock, partial(load, self.folder))
        convert = partial(strata.convert_model, self.source, plan=self.folder / "plan.json")
        yield "`convert`", timed(lambda: stock().save_pretrained(next(names)), lambda: convert(next(names)))
        yield "`verify`", timed(stock, partial(strata.verify, self.folder))
        if (self.folder / "prices.json").exists():
            yield "`select`", timed(stock, lambda: strata.select(self.folder, next(names) / "plan.json", times=4))


@contextmanager
def serving(location: str, dtype: str) -> Iterator[Callable[[str], object]]:
    """Gives a function that asks a `transformers serve` of this model for a completion."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]

    def ask(text: str) -> object:
        body = json.dumps({"model": location, "prompt": text, "max_tokens": NEW_TOKENS, "temperature": 0}).encode()
        request = urllib.request.Request(f"http://127.0.0.1:{port}/v1/completions", body)
        request.add_header("Content-Type", "application/json")
        with urllib.request.urlopen(request) as response:
            return json.load(response)

    command = [str(Path(sys.executable).with_name("transformers")), "serve", location, "--trust-remote-code"]
    command += ["--dtype", dtype]
    with subprocess.Popen([*command, "--host", "127.0.0.1", "--port", str(port)], stdout=sys.stderr) as server:
        try:
            while server.poll() is None:
                with suppress(ConnectionError), socket.create_connection(("127.0.0.1", port)):
                    break
                time.sleep(0.5)
            ask("Warm up. " * 20)
            yield ask
        finally:
            server.terminate()


PARTS = ["plain", "kernels", "hosted", "int8", "pipeline", "batch", "chat", "serve", "files"]


@torch.no_grad()
def main(
    source: str,
    folder: Path,
    tokens: list[int] = [128, 2048],  # noqa: B006
    only: list[str] = PARTS,
    rounds: int = 3,
    dtype: str = "auto",
) -> None:
    """Print how many times as fast as the baseline each call is."""
    print("| Call | Tokens | Baseline | Ours | Times as fast |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(source, folder, Path(scratch), dtype)
        for part in only:
            for length in [0] if part == "files" else tokens:
                for label, measures in getattr(bench, part)(length):
                    times = take_turns(measures, rounds)
                    medians = " | ".join(f"{Spread.of(side).median:.2f} s" for side in times.values())
                    gain = Spread.of_ratios(times["baseline"], times["ours"])
                    print(f"| {label} | {length or ''} | {medians} | {gain} |", flush=True)


if __name__ == "__main__":
    typer.run(main)
