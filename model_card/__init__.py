"""Results for people: `summary` in words, `plots` in pictures, and `card` as Markdown."""
