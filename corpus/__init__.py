"""Documents and graphs in: files, datasets, chats, the built-in text, treebanks, token windows and their hashes."""

from strata.corpus.documents import Data, Document, DocumentSource
from strata.corpus.treebank import Sentence, read_conllu
from strata.corpus.windows import Window, WindowMaker, Windows, encode, split_comparably, tokens_sha256

__all__ = [
    "Data",
    "Document",
    "DocumentSource",
    "Sentence",
    "Window",
    "WindowMaker",
    "Windows",
    "encode",
    "read_conllu",
    "split_comparably",
    "tokens_sha256",
]
