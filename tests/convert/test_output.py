"""An output is refused before the work if it could not be written after it."""

import errno
import os
from pathlib import Path
from types import SimpleNamespace

import pytest

from strata import StrataError
from strata.convert import output
from strata.convert.output import Destination, FileDestination


@pytest.fixture(autouse=True)
def _in_a_folder_with_an_output(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("out/inner").mkdir(parents=True)
    Path("out.json").write_text("mine")


def tree():
    return sorted(map(str, Path().rglob("*")))


@pytest.mark.parametrize("kind", [Destination, FileDestination])
@pytest.mark.parametrize(
    "path", ["out.json/new", "x" * 300, f"a/{'x' * 300}/b", "loop/new", "~no-such-user/new", "a\0b"]
)
def test_a_path_that_cannot_exist_is_refused(kind, path):
    Path("loop").symlink_to("loop")
    before = tree()
    with pytest.raises(StrataError, match="Choose another --out"):
        kind(path, overwrite=True)
    assert tree() == before


@pytest.mark.parametrize(("kind", "path"), [(Destination, "out"), (FileDestination, "out.json"), (Destination, "a/b")])
def test_the_check_changes_nothing(kind, path):
    before = tree()
    kind(path, overwrite=True)
    assert tree() == before


@pytest.mark.parametrize(
    ("kind", "path", "mount"),
    [(Destination, "out", "out"), (Destination, "out", "out/inner"), (FileDestination, "out.json", "out.json")],
)
def test_a_mount_point_is_never_replaced(kind, path, mount, monkeypatch):
    mounted = [SimpleNamespace(mountpoint=str(Path(mount).resolve()))]
    monkeypatch.setattr(output.psutil, "disk_partitions", lambda all: mounted)
    with pytest.raises(StrataError, match=f"{mount} is a mount point"):
        kind(path, overwrite=True)
    assert kind("out/inner/new", overwrite=False).path.name == "new"


@pytest.mark.parametrize(("call", "code"), [("mkdir", errno.EROFS), ("mkdir", errno.EDQUOT), ("rename", errno.EPERM)])
def test_what_only_the_file_system_knows_is_asked_first(call, code, monkeypatch):
    def refuse(*args, **keywords):
        raise OSError(code, os.strerror(code))

    before = tree()
    monkeypatch.setattr(os, call, refuse)
    with pytest.raises(StrataError, match=os.strerror(code)):
        Destination("out", overwrite=True)
    assert tree() == before


def test_a_store_inside_the_output_is_refused_although_neither_exists():
    with pytest.raises(StrataError, match="Scores would be saved inside"):
        Destination("new", overwrite=False, store=Path("new/scores"))


def test_a_folder_that_cannot_be_put_back_is_kept(monkeypatch):
    destination, rename = Destination("out", overwrite=True), os.rename

    def only_away(source, target):
        if Path(target).name == "out":
            raise OSError(errno.EIO, "Input/output error")
        rename(source, target)

    monkeypatch.setattr(os, "rename", only_away)
    with pytest.raises(StrataError, match="Input/output error"), destination.staged():
        pass
    assert len(list(Path().glob(".strata-partial-*/old/inner"))) == 1
