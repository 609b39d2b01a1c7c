"""What `shrink` and `localize` refuse and say for the engine that will serve their folder."""

from strata.convert.ranks import imbalance_notes
from strata.errors_strata import StrataError
from strata.eval.frontier import EngineSize
from strata.plan_strata import Plan
from strata.serving.limits import check_plan_servable
from strata.serving.slabs import Sizing, reserved_bytes
from strata.workflows.options import LocalizeOptions, ShrinkOptions


def check_for_engine(plan: Plan, options: LocalizeOptions | ShrinkOptions) -> None:
    """Before the weights are read: refuse what could not be served."""
    if uneven := [layer.heads for layer in plan.layers if layer.heads % options.ranks]:
        raise StrataError(
            f"A layer's {uneven[0]} query heads cannot be split over {options.ranks} ranks. Pass a --ranks that "
            f"divides {uneven[0]}."
        )
    if options.engine == "vllm":
        check_plan_servable(plan)


def rank_notes(plan: Plan, context: int, options: LocalizeOptions) -> list[str]:
    """Of the finished plan."""
    is_open = options.engine == "vllm" and options.ranks == 1
    return imbalance_notes(plan, context) if is_open else []


def size_in_vllm(plan: Plan, context: int, itemsize: int, ranks: int) -> EngineSize | None:
    """With the engine's default settings. None if the plugin refuses the plan."""
    try:
        check_plan_servable(plan)
        on_cpu, on_gpu = (reserved_bytes(plan, ranks, Sizing(context, itemsize, steps=steps)) for steps in (1, 2))
    except StrataError:
        return None
    return EngineSize(on_cpu, on_gpu)
