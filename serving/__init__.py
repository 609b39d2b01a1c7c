"""The vLLM plugin. `limits`, `slabs`, `sink_blocks` and `gathering` need no vLLM."""
