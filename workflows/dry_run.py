"""`strata shrink --dry-run`: what a job would take and could save, from the config and the text alone."""

from dataclasses import asdict, dataclass
from typing import Any

import torch

from strata.convert.source import Converted
from strata.defaults import MIN_DOCUMENTS
from strata.display.parts import Rows
from strata.eval.tasks.planted import ordinary_tokens
from strata.modeling_strata import StrataForCausalLM
from strata.runtime import memory
from strata.runtime.device import measuring_dtype, parse_dtype
from strata.runtime.forecast import Pace, describe_span
from strata.selection.restrictions import allowed_sizes
from strata.terminal import size
from strata.workflows.compress import Work, read_inputs
from strata.workflows.loading import Job, LoadedModel
from strata.workflows.option_types import takes
from strata.workflows.options import ShrinkOptions
from strata.workflows.shrink import Shrinking


@dataclass(frozen=True)
class ShrinkPreview:
    """Bytes of a cache are those of one sequence at `context`."""

    device: str
    seconds: tuple[float, float]  # if every check is decided at its first look, and if none is
    memory_bytes: int
    free_bytes: int
    context: int
    documents_needed: int
    documents_wanted: int
    documents_found: int
    has_second_try: bool
    source_bytes: int  # in 16 bits
    goal_bytes: int | None  # by --times
    least_bytes: int  # of any plan, whatever it loses

    def _saving(self, needed: float) -> str:
        return f"{self.source_bytes / needed:.3g} times saves {size(round(self.source_bytes - needed))}"

    def rows(self) -> Rows:
        span = describe_span(self.seconds)
        wanted = f"{self.documents_found} of the {self.documents_wanted} documents that it wants"
        second = "more are there" if self.has_second_try else "none are kept"
        goal = f"the goal of {self._saving(self.goal_bytes)}; " if self.goal_bytes else ""
        return [
            ("Time", f"about {span} on {self.device}"),
            ("Memory", f"about {size(self.memory_bytes)}, of {size(self.free_bytes)} free"),
            (
                "Text",
                f"{wanted} (at least {self.documents_needed}), up to {self.context} tokens; {second} for a second try",
            ),
            ("KV cache", f"{size(self.source_bytes)} for each sequence of {self.context} tokens, in 16 bits"),
            (
                "Could save",
                f"{goal}FP8's {self._saving(self.source_bytes / 2)}; at the most, {self._saving(self.least_bytes)}",
            ),
        ]

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)


@takes(ShrinkOptions)
def preview_shrink(options: ShrinkOptions) -> ShrinkPreview:
    """What `shrink` would take with these options. No weights are downloaded, and nothing is written.

    Raises:
        StrataError: On whatever `shrink` would refuse before it loads the weights.
    """
    job, strategy = Job.start(options), Shrinking(options)
    inputs = read_inputs(options, strategy, job.runner)
    source = inputs.source
    stored = job.dtype or parse_dtype(source.config.dtype) or torch.float32
    with torch.device("meta"):
        empty = StrataForCausalLM(source.config).to(measuring_dtype(stored, job.device, job.dtype))
    converted, vocabulary = (
        Converted(empty, source.tokenizer, [], None, []),
        ordinary_tokens(source.tokenizer, source.config),
    )
    model = LoadedModel(source, strategy.shape, converted, stored, "", [], vocabulary)
    strategy.check_weights(model)

    space, costs = strategy.space, Work.of(inputs, model, strategy, options, job.runner).costs(strategy)
    pace = Pace(model.dense, space.context, strategy.kept_tokens, job.device)
    sizes, (wanted, least) = allowed_sizes(space, strategy.constraints), map(sum, strategy.documents())
    return ShrinkPreview(
        device=str(job.device),
        seconds=pace.span(costs),
        memory_bytes=pace.peak_bytes(costs),
        free_bytes=memory.free_bytes(job.device),
        context=space.context,
        documents_needed=MIN_DOCUMENTS + least,
        documents_wanted=options.verdict_documents + wanted,
        documents_found=len(inputs.confirmation) + len(inputs.texts[0].first),
        has_second_try=inputs.reserve is not None,
        source_bytes=space.source_bytes,
        goal_bytes=space.budget(options.times, sizes) if options.times else None,
        least_bytes=int(sizes.min(1).sum()),
    )
