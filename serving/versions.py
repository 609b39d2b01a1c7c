"""All that differs between the supported versions of vLLM.

To tell the scheduler what it keeps, a layer in 0.32 gives a spec, whose class is registered with a manager.
In 0.36 it names the manager and its parameters.
"""

from dataclasses import dataclass, fields
from math import ceil
from typing import Any

import vllm
from vllm.model_executor.layers.attention import Attention
from vllm.v1.core.single_type_kv_cache_manager import SlidingWindowManager

from strata.serving.blocks import Hit, KeepsSinks, hit_with_sinks, mask_with_sinks
from strata.serving.limits import release_of
from strata.serving.slabs import Kind

if release_of(vllm.__version__) == "0.32":
    from vllm.v1.kv_cache_interface import SlidingWindowSpec
    from vllm.v1.kv_cache_spec_registry import KVCacheSpecRegistry

    @dataclass(frozen=True, kw_only=True)
    class SinkWindowSpec(SlidingWindowSpec):
        sinks: int

        @property
        def sink_blocks(self) -> int:
            return ceil(self.sinks / self.block_size)

        def max_admission_blocks_per_request(self, *args: Any, **kwargs: Any) -> int:
            return self.sink_blocks + super().max_admission_blocks_per_request(*args, **kwargs)

        def is_uniform_with_collection(self, kv_cache_specs: dict[str, Any]) -> bool:
            return all(spec == self for spec in kv_cache_specs.values())

    class SinkWindowManager(KeepsSinks):
        @property
        def sink_blocks(self) -> int:
            return self.kv_cache_spec.sink_blocks

        @classmethod
        def reachable_block_mask(cls, **asked: Any) -> list[bool] | None:
            mask = super().reachable_block_mask(**asked)
            return mask_with_sinks(mask, asked["start_block"], asked["kv_cache_spec"].sink_blocks)

        @classmethod
        def find_longest_cache_hit(cls, **search: Any) -> Hit:
            spec = search["kv_cache_spec"]
            return hit_with_sinks(super().find_longest_cache_hit, spec.sink_blocks, spec.block_size, **search)

    # The scheduler's process imports this file when it unpickles a spec. An empty registry would take ours for all.
    KVCacheSpecRegistry._ensure_registered()
    KVCacheSpecRegistry.register(SinkWindowSpec, SinkWindowManager)

    class DeclaresKind(Attention):
        kind: Kind

        def get_kv_cache_spec(self, vllm_config: Any) -> Any:
            spec = super().get_kv_cache_spec(vllm_config)
            if self.kind.window is None:
                return spec
            stock = {field.name: getattr(spec, field.name) for field in fields(spec)}
            return SinkWindowSpec(**stock | {"sliding_window": self.kind.window, "sinks": self.kind.sinks})

    def finish_loading(backbone: Any) -> None:
        """The engine calls this hook only on the outermost model."""
        if hasattr(backbone, "process_weights_after_loading"):
            backbone.process_weights_after_loading()

else:

    def _sink_blocks(manager_config: Any, block_size: int) -> int:
        return ceil(manager_config.params.sinks / block_size)

    class SinkWindowManager(KeepsSinks):  # type: ignore[no-redef]
        @dataclass(frozen=True, slots=True)
        class Params(SlidingWindowManager.Params):
            sinks: int = 0

        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **kwargs)
            self.num_retained_tokens = SlidingWindowManager.sliding_window_reach(self.manager_config)

        @classmethod
        def sliding_window_reach(cls, config: Any) -> int:
            """The worker erases all that is further back from its block table, the sinks too. 0 stops that."""
            return 0 if config.params.sinks else super().sliding_window_reach(config)

        @property
        def sink_blocks(self) -> int:
            return _sink_blocks(self.manager_config, self.block_size)

        @classmethod
        def max_admission_blocks(cls, config: Any, block_size: int, *args: Any, **kwargs: Any) -> int:
            return _sink_blocks(config, block_size) + super().max_admission_blocks(config, block_size, *args, **kwargs)

        @classmethod
        def reachable_block_mask(cls, **asked: Any) -> list[bool] | None:
            kept = _sink_blocks(asked["manager_config"], asked["block_size"])
            return mask_with_sinks(super().reachable_block_mask(**asked), asked["start_block"], kept)

        @classmethod
        def find_longest_cache_hit(cls, **search: Any) -> Hit:
            kept = _sink_blocks(search["manager_config"], size := search["block_size"])
            return hit_with_sinks(super().find_longest_cache_hit, kept, size, **search)

    class DeclaresKind(Attention):  # type: ignore[no-redef]
        kind: Kind

        def get_kv_cache_config(self, vllm_config: Any) -> Any:
            stock, (window, sinks) = super().get_kv_cache_config(vllm_config), self.kind
            if window is None:
                return stock
            return SinkWindowManager.layer_config(stock.spec, sliding_window=window, sinks=sinks)

    def finish_loading(backbone: Any) -> None:
        """The engine has called the hook of every module."""
