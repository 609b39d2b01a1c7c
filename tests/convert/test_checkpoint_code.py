"""The code in a checkpoint runs on the oldest Python that a supported transformers does."""

import ast

import pytest
import vermin

from strata.convert.save import code_files

OLDEST = (3, 10)


def needs(source):
    """The first Python 3 that has all the syntax and the standard library's names that `source` uses."""
    config = vermin.Config()
    config.set_eval_annotations(True)
    return vermin.detect(source, config=config)[1]


@pytest.mark.parametrize("path", code_files(), ids=lambda path: path.name)
def test_a_checkpoints_file_needs_nothing_newer(path):
    ast.parse(source := path.read_text(encoding="utf-8"), feature_version=OLDEST)
    assert needs(source) <= OLDEST


@pytest.mark.parametrize(
    "source",
    [
        "from typing import Self",
        "import hashlib\nhashlib.file_digest(file, 'sha256')",
        "import warnings\nwarnings.catch_warnings(action='ignore')",
        "try: pass\nexcept* OSError: pass",
    ],
)
def test_what_python_3_11_added_is_seen(source):
    assert needs(source) > OLDEST


def test_the_card_names_that_python(imported):
    assert "needs Python {}.{} or later".format(*OLDEST) in (imported / "README.md").read_text()
