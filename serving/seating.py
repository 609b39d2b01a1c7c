"""A plan's layer as the paged kernels take it: each head with its seats in the pages, and its codecs."""

import torch

from strata.convert.ranks import heads_of_rank
from strata.kernels.pages import PagedHead, Seat
from strata.plan_strata import Plan, row_bytes
from strata.quantization_strata import find_coder
from strata.serving.slabs import Layout, Tenant


def seat_heads(
    plan: Plan, layout: Layout, index: int, rank: int, dtype: torch.dtype, device: torch.device
) -> list[PagedHead]:
    """A rank's KV heads of one layer, whose exact tokens are stored in `dtype`."""
    layer, heads = plan.layers[index], []
    groups = {head: group._replace(heads=(head,)) for group in plan.groups(index) for head in group.heads}

    def seat(tenant: Tenant, key_bytes: int) -> Seat:
        slab, offset = layout.places[rank][tenant]
        size = layout.slabs[slab].block_size
        return Seat(slab, size, offset * size, (offset + key_bytes) * size)

    for number, head in enumerate(heads_of_rank(layer.kv_heads, rank, len(layout.places))):
        group, tenant = groups[head], Tenant(index, number, is_quantized=True)
        paged = PagedHead(group, seat(tenant._replace(is_quantized=False), layer.head_dim * dtype.itemsize))
        if plan.quantizer and group.bits and tenant in layout.places[rank]:
            coder = find_coder(plan.quantizer, plan.calibration, layer.head_dim, device, dtype)
            quantized = seat(tenant, row_bytes(layer.head_dim, group.bits[0]))
            paged = paged._replace(quantized=quantized, codecs=coder.codecs(index, group))
        heads.append(paged)
    return heads
