"""`strata shrink`: a window and bits for each head, by a knapsack under a budget of bytes."""

import json
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from strata.configuration_strata import CALIBRATION_FILE
from strata.convert.source import Source
from strata.convert.weights import plain_tensors
from strata.corpus import Data, Window, WindowMaker
from strata.defaults import MIN_DOCUMENTS
from strata.errors_strata import StrataError
from strata.eval.checks.perplexity import reach_of
from strata.eval.frontier import ShrinkResult, SizePoint
from strata.eval.kv_size import KVResult
from strata.eval.report import Report
from strata.eval.tasks.planted import has_room
from strata.eval.tasks.prompts import question_hashes
from strata.plan_strata import LOCAL_GRAPH, Selection
from strata.runtime.device import parse_dtype
from strata.runtime.forecast import Cost
from strata.runtime.runner import Runner
from strata.selection.constraints import parse_heads
from strata.selection.estimator import Estimator, estimating_cost
from strata.selection.knapsack import Knapsack
from strata.selection.restrictions import allowed_sizes, with_graph_marks
from strata.selection.search import ROUNDS, TOLERANCE, TRIALS, Search, allowed_losses, estimated
from strata.selection.search_space import SearchSpace, shortest_window
from strata.selection.sensitivities import PRICES_FILE, prices_to_dict
from strata.selection.validation import Trial
from strata.workflows.advice import advise_larger
from strata.workflows.compress import Chosen, Run, Strategy, compress
from strata.workflows.for_serving import check_for_engine, size_in_vllm
from strata.workflows.loading import LoadedModel, choose_shape, cover_system_prompt, plan_in_shape
from strata.workflows.option_types import takes
from strata.workflows.options import ShrinkOptions
from strata.workflows.reporting import describe_documents
from strata.workflows.select import constraints_of


class _Searched(NamedTuple):
    run: Run
    search: Search
    calibration: Any
    chosen: np.ndarray
    used: list[str]  # the hashes of the text that chose it


class Shrinking(Strategy):
    kept_tokens = 0.4
    calibrates = True

    def __init__(self, options: ShrinkOptions) -> None:
        self.options, self.margin, self.constraints = options, options.verdict_margin, constraints_of(options)
        self.may_grow, self.tries = options.times is None, 1
        self.fits_context_to_text = options.context is None and (options.data is not None or options.tasks is not None)

    def _keep_graph_heads(self) -> None:
        """Those of the source stay local, unless they are forced to be global."""
        asked, layer, shape = self.constraints, self.source.config.graph_layer, self.shape
        kept, local = asked.forced(shape)
        marked = [
            (layer, head) for head, mode in enumerate(self.source.config.plan.head_modes[layer]) if mode == LOCAL_GRAPH
        ]
        if (graph := parse_heads("", marked, shape) & ~kept).any() and not asked.graph_heads:
            forced = [shape.name(head) for head in np.flatnonzero(local | graph)]
            self.constraints = replace(asked, force_local=forced, graph_heads=int(graph.sum()))

    def open(self, source: Source, data: Data, runner: Runner) -> WindowMaker:
        options, config = self.options, source.config
        context = source.choose_context(config.max_context if self.fits_context_to_text else options.context)
        self.source = source
        shape = choose_shape(source, context, shortest_window(context), options.sinks)
        maker = WindowMaker(source.tokenizer, context, config.vocab_size, takes_window=False)
        self.shape = cover_system_prompt(source, shape, maker, data, options.sinks is not None)
        self.start = plan_in_shape(source, self.shape).dense()
        maker.beyond = self.shape.local_window + self.shape.sink_tokens
        check_for_engine(self.start, options)
        self._keep_graph_heads()
        return maker

    def documents(self) -> tuple[Sequence[int], Sequence[int]]:
        return [self.options.calibration_documents, 0], [1, 0]

    def fit(self, confirmation: Sequence[Window], maker: WindowMaker) -> None:
        """A plan is made for the length that its verdict will reach, so that the text tests every window."""
        source, reach, sinks = self.source, reach_of(confirmation), self.shape.sink_tokens
        window = shortest_window(reach)
        if reach < self.shape.context:
            found = (
                f"Only {reach} of the context's {self.shape.context} tokens are reached by {MIN_DOCUMENTS} documents"
            )
            if not has_room(reach, window, sinks):
                raise StrataError(f"{found}: too few to test a window of {window} and {sinks} sinks. Give longer ones.")
            maker.remark(f"{found}, so the plan and its size are for that length. Give longer text for a longer one.")
        shortest = choose_shape(source, reach, window, sinks)
        dtype = parse_dtype(self.options.dtype) or source.config.dtype
        self.space = SearchSpace.of(
            plan_in_shape(source, shortest), reach, dtype.itemsize if isinstance(dtype, torch.dtype) else 2
        )
        self.shape = choose_shape(source, reach, self.space.windows[0], sinks)
        self.start = plan_in_shape(source, self.shape).dense()
        self._budget()

    def _budget(self) -> int:
        return self.space.budget(self.options.times, allowed_sizes(self.space, self.constraints))

    def check_weights(self, model: LoadedModel) -> None:
        self.model, self.space = model, replace(self.space, itemsize=model.stored_dtype.itemsize)
        self._budget()

    def _trial(self, run: Run) -> Trial:
        return run.trial(self.start, self.space.context, run.texts.first, self.options, validates=True)

    def costs(self, run: Run) -> list[Cost]:
        trial = self._trial(run)
        plans, words = (1, "a first plan") if self.options.times else (TRIALS + 1, f"about {TRIALS + 1} plans")
        return [estimating_cost(self.start, trial.calibration, ROUNDS, True), trial.cost(f"measure {words}", plans)]

    def choose(self, run: Run, calibration: Any) -> Chosen:
        options, space, model, runner, windows = self.options, self.space, run.model, run.runner, run.texts.first
        trial = self._trial(run)
        estimator = Estimator(
            dense=model.dense,
            space=space,
            data=trial.calibration,
            runner=runner,
            allowed=allowed_losses(self.margin),
            calibration=calibration,
        )

        def measure(chosen: np.ndarray) -> np.ndarray:
            return trial.losses(model.dense.under(space.plan(chosen, calibration)), estimator.can_copy)[0]

        runner.say(f"Estimating {space.sizes.shape[1]} choices for each of {space.heads} KV heads.")
        estimator.estimate_around(space.source)
        search = Search(estimator, partial(Knapsack.of, constraints=self.constraints), measure, tolerance=TOLERANCE)
        chosen = search.smallest() if options.times is None else search.of_size(self._budget())

        used = [digest for window in windows for digest in window.hashes] + trial.calibration.question_hashes
        self._searched = _Searched(run, search, calibration, chosen, used)
        return self._as_chosen(self._searched)

    def larger(self, first: Report) -> Chosen | None:
        searched, read = self._searched, first.provenance["data"]["confirmation"]
        if (chosen := searched.search.larger(searched.chosen)) is None:
            return None
        self.tries += 1
        used = [*searched.used, *filter(None, read["text_sha256"]), *read["tokens_sha256"]]
        used += question_hashes(given.confirmation) if (given := searched.run.supply.given) else []
        return self._as_chosen(searched._replace(chosen=chosen, used=used))

    def _as_chosen(self, searched: _Searched) -> Chosen:
        run, search, calibration, chosen, used = searched
        space, model, windows = self.space, run.model, run.texts.first
        method = f"a window and bits for each head, estimated in {ROUNDS} rounds"
        record = Selection(method, 0.0, None, run.seed, space.context, model.weights, used, model.backbone)
        stored = prices_to_dict(search.sensitivities, record, calibration and calibration.sha256)
        files = {PRICES_FILE: f"{json.dumps(stored)}\n".encode()}
        files |= {} if calibration is None else {CALIBRATION_FILE: calibration.data}
        plan = with_graph_marks(space.plan(chosen, calibration), space, self.constraints.graph_heads)
        self.frontier = search.frontier(chosen)
        plan = replace(plan, selection=estimated(record, search.sensitivities, chosen))
        return Chosen(plan, files, texts={"calibration": describe_documents(run.data, windows)})

    def _sizes(self, kv: KVResult, frontier: list[SizePoint]) -> ShrinkResult:
        model, memory, space = self.model.converted.model, int(self.options.memory * 1e9), self.space
        tensors = {tensor.data_ptr(): tensor for _, tensor in plain_tensors(model.state_dict())}  # tied ones count once
        weights = sum(
            tensor.numel() * (space.itemsize if tensor.dtype == model.dtype else tensor.itemsize)
            for tensor in tensors.values()
        )
        return ShrinkResult(
            goal=self.options.times,
            times=space.source_bytes / kv.needed_bytes,
            bytes=kv.needed_bytes,
            source_bytes=space.source_bytes,
            weight_bytes=weights,
            memory=memory,
            sequences=max(memory - weights - kv.calibration_bytes, 0) // kv.allocated_bytes,
            source_sequences=max(memory - weights, 0) // space.source_bytes,
            frontier=frontier,
            tries=self.tries,
            vllm=size_in_vllm(kv.plan, space.context, space.itemsize, self.options.ranks),
        )

    def finish(self, report: Report) -> Report:
        return advise_larger(replace(report, shrink=self._sizes(report.kv, self.frontier)), self.options)


@takes(ShrinkOptions)
def shrink(options: ShrinkOptions) -> Report:
    """Give each KV head of `model` the window and the bits that it needs, confirm that, and write it to `out`.

    The cache is `times` smaller than the source's in 16 bits, or else the smallest that should pass. If that one
    does not, a larger one is confirmed on other text, where there is any. It splits under `torchrun`.
    A verdict that did not pass is no error: the folder is written, and `report.verdict.passed` is False.

    Raises:
        StrataError: On bad input. Nothing is written then.
    """
    return compress(options, Shrinking(options))
