"""What several test files share: tiny models, oracles, and the stand-in Hub."""
