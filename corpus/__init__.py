"""Documents in: files, the built-in text, token windows and their hashes."""

from strata.corpus.documents import Document, DocumentSource, describe_source, read_documents
from strata.corpus.windows import Corpus, Window, split_corpus

__all__ = ["Corpus", "Document", "DocumentSource", "Window", "describe_source", "read_documents", "split_corpus"]
