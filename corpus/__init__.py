"""Documents and graphs in: files, datasets, the built-in text, treebanks, token windows and their hashes."""

from strata.corpus.documents import Data, DocumentSource
from strata.corpus.records import Document
from strata.corpus.splitting import split_corpus
from strata.corpus.treebank import Sentence, read_conllu
from strata.corpus.windows import Window, WindowMaker, Windows, encode, tokens_sha256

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
    "split_corpus",
    "tokens_sha256",
]
