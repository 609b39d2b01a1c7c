"""The profiler: how fast a model prefills and decodes, beside its dense and its stock form."""
