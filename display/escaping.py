"""Keeping users' text as text in Markdown."""

import re


def one_line(text: str) -> str:
    """Without line breaks, control characters, and the stand-ins for bytes of a file name that are no text."""
    return " ".join(re.sub(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]", " ", text).split())


def plain(text: str) -> str:
    """Text on one line that Markdown, HTML and the Hub's maths all leave as it is."""
    return re.sub(r"[\\`*_\[\]<>|&#~$!@]|:(?=//)|(?<=www)\.", lambda m: f"&#{ord(m[0])};", one_line(text))
