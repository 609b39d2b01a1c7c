"""Which programs the graph heads get."""

from collections import Counter
from collections.abc import Sequence
from itertools import product

from strata.configuration_strata import MAX_PROGRAM_STEPS, StrataConfig
from strata.errors_strata import StrataError
from strata.graph.wording import DEFAULT_ROLES, Program
from strata.plan_strata import LOCAL_GRAPH, Plan

# Query heads that get a program when nothing says how many: six roles, and three programs of two steps.
DEFAULT_PROGRAMS = 9
# ARG1 comes first, since in PropBank it is the role that most often holds a clause.
_LINKS = ("ARG1", *(role for role in DEFAULT_ROLES if role != "ARG1"))


def parse_programs(programs: str | Sequence[Sequence[str]]) -> list[Program]:
    """From lists of roles, or from text such as "ARG0,ARG1,ARG1/ARG0"."""
    paths = programs.split(",") if isinstance(programs, str) else programs
    parsed = [tuple(str(role).strip() for role in (p.split("/") if isinstance(p, str) else p)) for p in paths]
    if not parsed or not all(1 <= len(program) <= MAX_PROGRAM_STEPS and all(program) for program in parsed):
        raise StrataError(
            f"--programs must list paths of one or two roles, as in ARG0,ARG1,ARG1/ARG0; got {programs!r}."
        )
    if twice := [program for program, count in Counter(parsed).items() if count > 1]:
        raise StrataError(f"--programs has {'/'.join(twice[0])} twice.")
    return parsed


def check_graph_heads(count: int | None, config: StrataConfig) -> None:
    if count is not None and count > (most := config.attention_layers[config.graph_layer].kv_heads):
        raise StrataError(f"--graph-heads {count} is more than the {most} KV heads of the final layer.")


def choose_programs(
    config: StrataConfig, graph_heads: int | None, given: list[Program] | None, roles: Counter[str] | None
) -> tuple[int, list[Program]]:
    """How many KV heads read the graph, and their programs. `roles` counts those of real graphs."""
    check_graph_heads(graph_heads, config)
    final = config.attention_layers[config.graph_layer]
    group = final.heads // final.kv_heads
    if graph_heads is None:
        given = given or (config.programs if roles is None else None)  # training again keeps the programs
        reserved = config.plan.head_modes[config.graph_layer].count(LOCAL_GRAPH)
        wanted = len(given) if given else 0 if reserved else min(DEFAULT_PROGRAMS, len(roles or ()) or DEFAULT_PROGRAMS)
        graph_heads = max(reserved, min(-(-wanted // group), final.kv_heads))
    room = graph_heads * group
    if given and len(given) > room:
        raise StrataError(
            f"--programs lists {len(given)}, but {graph_heads} of the final layer's {final.kv_heads} KV heads have "
            f"room for {room}, one for each query head."
        )
    if roles is not None and not given:
        return graph_heads, [(role,) for role, _ in roles.most_common(room)]
    return graph_heads, given or [*((role,) for role in DEFAULT_ROLES), *product(_LINKS, DEFAULT_ROLES)][:room]


def by_query_head(config: StrataConfig, plan: Plan, programs: Sequence[Program]) -> list[list[str] | None]:
    """`graph_programs`: the programs, in order, on the query heads of the plan's LOCAL_GRAPH heads.

    If every layer slides in the source, no head has that mode, and all are local already.
    """
    final, waiting = config.attention_layers[config.graph_layer], map(list, programs)
    modes = plan.head_modes[config.graph_layer]
    reads = [mode == LOCAL_GRAPH or final.window is not None for mode in modes]
    placed = [
        next(waiting, None) if is_graph_head else None
        for is_graph_head in reads
        for _ in range(final.heads // final.kv_heads)
    ]
    return placed + [None] * (config.num_attention_heads - len(placed))
