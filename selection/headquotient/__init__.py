"""The release's way to choose local heads: an audit of heads, pairs and triples, and a mixed-integer program."""
