"""Text that is safe to print."""

import re


def printable(text: str) -> str:
    """Names come from other people's files, and must not drive the terminal. Line breaks stay."""
    return re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", lambda match: ascii(match[0])[1:-1], text)
