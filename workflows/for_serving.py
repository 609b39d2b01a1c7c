"""What `localize` chooses, refuses and says for the engine that will serve its folder."""

from strata.convert.ranks import imbalance_notes
from strata.convert.source import Source
from strata.errors_strata import StrataError
from strata.plan_strata import Plan
from strata.selection.shape import HeadIndex
from strata.serving.limits import BLOCK_SIZE, SERVING_SINKS, check_plan_servable, fits_blocks
from strata.workflows.loading import choose_shape
from strata.workflows.options import LocalizeOptions


def sink_block(options: LocalizeOptions) -> int:
    """Sinks that Strata chooses come in multiples of this."""
    return BLOCK_SIZE if options.engine == "vllm" else 1


def shape_for_engine(source: Source, shape: HeadIndex, options: LocalizeOptions) -> HeadIndex:
    """Raise the default window and sinks to what vLLM's own kernel takes. Those that were given stand."""
    if options.engine != "vllm":
        return shape
    window = options.window or max(shape.local_window, BLOCK_SIZE)
    sinks = max(shape.sink_tokens + -shape.sink_tokens % BLOCK_SIZE, SERVING_SINKS)
    return choose_shape(source, shape.context, window, sinks if options.sinks is None else options.sinks)


def check_ranks(plan: Plan, ranks: int) -> None:
    if uneven := [layer.heads for layer in plan.layers if layer.heads % ranks]:
        raise StrataError(
            f"A layer's {uneven[0]} query heads cannot be split over {ranks} ranks. Pass a --ranks that "
            f"divides {uneven[0]}."
        )


def check_for_engine(plan: Plan, has_local_heads: bool, options: LocalizeOptions) -> list[str]:
    """Before the weights are read: refuse what could not be served, and say what would be served slowly."""
    check_ranks(plan, options.ranks)
    if options.engine != "vllm":
        return []
    check_plan_servable(plan)
    window, sinks = plan.local_windows[0], plan.sinks
    if not has_local_heads or fits_blocks(window, sinks, BLOCK_SIZE):
        return []
    return [
        f"The window of {window} and the {sinks} sinks stay as they were given, and take vLLM's slower path. Its own "
        f"kernel needs sinks in multiples of {BLOCK_SIZE}, and a window of at least {BLOCK_SIZE}."
    ]


def rank_notes(plan: Plan, context: int, options: LocalizeOptions) -> list[str]:
    """Of the finished plan."""
    is_open = options.engine == "vllm" and options.ranks == 1
    return imbalance_notes(plan, context) if is_open else []
