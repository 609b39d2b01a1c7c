"""A cache's first step in a layer with bits, in plain torch.

All heads' keys and values are rounded at once, and the queries attend to what that gives, so no row is unpacked.
"""

from typing import cast

import torch

from .attention_strata import (
    AttentionCall,
    add_exact,
    attend_expanded,
    joined,
    lagging_part,
    pieces_of,
    write_states,
)
from .joining_strata import JoinedLayer, has_quantized_tokens, split_heads
from .step_strata import Step, is_eager_inference
from .stores_strata import States


def is_joined_prompt(call: AttentionCall) -> bool:
    step, cache = call.step, call.cache
    if step.is_static or not step.is_first or call.scoring or step.plan.sparse_v or not is_eager_inference():
        return False
    is_shared = cache is not None and cache.parts[0].is_shared
    return has_quantized_tokens(call.groups) and max(step.ends) > step.plan.lag and not is_shared


def _quantize(call: AttentionCall, layer: JoinedLayer, states: States) -> States:
    """Store the tokens that leave the exact window. Returns their keys and values as their rows would give them."""
    step, group = cast(Step, call.step), layer.groups[0]
    late, rows, expanded = step.delayed(group), [], []
    leaving = torch.cat([state.narrow(2, group.sinks, late.width) for state in states], dim=1)
    phases = layer.phases(late, "all", late.index.to(layer.device))
    for piece in pieces_of(slice(0, late.width)):
        means = layer.means(phases[:, :, piece])
        rounded = layer.round(leaving[:, :, piece], means)
        rows += [] if call.cache is None else [layer.rows_of(rounded)]
        expanded.append((rounded.levels.mul_(rounded.scales).add_(means) @ layer.inverse).to(leaving.dtype))
    for number, *pieces in zip(layer.numbers, *rows, strict=True):
        if (part := call.caches[number]) is not None:
            stored = list(map(joined, zip(*pieces, strict=True)))
            write_states(part.stores[1], part.group.quantized_window, late, stored)
    return list(joined(expanded).chunk(2, dim=1))


def attend_to_prompt(call: AttentionCall, layer: JoinedLayer, tensors: States) -> torch.Tensor:
    """For `attend_joined`."""
    step, (query, *states), group = cast(Step, call.step), tensors, layer.groups[0]
    late, quantized = step.delayed(group), _quantize(call, layer, states)
    for number, *new in zip(layer.numbers, *(split_heads(state, layer.sizes) for state in states), strict=True):
        if (part := call.caches[number]) is not None:
            write_states(part.stores[0], group.exact_window, step, new)

    runs, outputs, key_index = layer.by_window(late.width), [], late.index.to(layer.device)
    by_window = (split_heads(tensor, [run.heads for run in runs]) for tensor in (query, *states, *quantized))
    for (window, _, _), queries, *found in zip(runs, *by_window, strict=True):
        parts = [lagging_part(found[2:], key_index, step, group, window), add_exact(found[:2], step, group, None)]
        heads = queries.reshape(len(queries), -1, step.width, queries.shape[3])
        outputs.append(attend_expanded(heads, parts, step, call.dropout).reshape(queries.shape))
    return joined(outputs, 1)
