"""The vLLM plugin. Only `limits` and `slabs` can be imported without vLLM."""
