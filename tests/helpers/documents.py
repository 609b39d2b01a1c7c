"""One small table in many forms, and reading it back."""

import io
import json

import numpy as np
import pandas as pd
import pytest

from strata.corpus import Data

TEXTS = ["Қазақстан\u2028line", 'a "quoted"; text,\n\nsecond line', "中文 🙂", "NA"]
ROWS = [{"id": i, "text": text, "lang": "kk"} for i, text in enumerate(TEXTS)]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
FRAME = pd.DataFrame(ROWS)
CSV = FRAME.to_csv(index=False)
IDS = np.arange(60, dtype=np.uint16).reshape(3, 20)


def read(source, **options):
    contents = [document.content for document in Data(source, **options).documents()]
    return [content if isinstance(content, str) else content.tolist() for content in contents]


def saved(folder, name, content):
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder / name


def numpy_file(save, *args, **arrays):
    save(file := io.BytesIO(), *args, **arrays)
    return file.getvalue()


def names(cases):
    return pytest.mark.parametrize("name", cases)


def jsonl(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def noted(source, **options):
    """The documents' contents, and all that was said about reading them."""
    notes = []
    contents = [document.content for document in Data(source, **options).documents(notes.append)]
    return contents, " ".join(notes)
