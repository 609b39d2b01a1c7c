"""Windows: which documents give one, and how they are shared out."""

import json
import tracemalloc
from types import SimpleNamespace

import numpy as np
import pytest

from strata import StrataError, evaluate_perplexity
from strata.corpus import Data, WindowMaker, encode, split_comparably

from helpers.documents import jsonl
from helpers.sources import save_source, texts, tiny_tokenizer


def split(documents, calibration=None, confirm=10, calibrate=4):
    maker, calibration = WindowMaker(tiny_tokenizer(), 64, 320), calibration and Data(calibration)
    counts = {"confirm": confirm, "calibrate": calibrate, "at_least": 8, "calibrate_at_least": 1}
    parts = split_comparably(maker, Data(documents), calibration, **counts)
    return *([tuple(window.tokens.tolist()) for window in part] for part in parts), maker.passed_over


def test_one_source_is_split_without_overlap_and_the_rest_is_counted():
    good = texts(14)
    confirmation, calibration, passed_over = split(["short", " ", good[0], good[0], good[0] + " more", *good[1:]])
    assert (len(confirmation), len(calibration), len({*confirmation, *calibration})) == (10, 4, 14)
    assert passed_over == {"short": 1, "empty": 1, "duplicate": 2}
    assert list(confirmation[0]) == tiny_tokenizer()(good[0]).input_ids[:64]


def test_calibration_passes_over_documents_that_confirm():
    confirmation, calibration, passed_over = split(texts(10), calibration=texts(11))
    assert (len(confirmation), len(calibration), passed_over["duplicate"]) == (8, 3, 8)  # two are set aside
    assert set(confirmation).isdisjoint(calibration)
    with pytest.raises(StrataError, match="not among the confirmation's"):
        split(texts(8), calibration=texts(8))


def test_a_short_supply_still_leaves_enough_to_confirm():
    confirmation, calibration, _ = split(texts(9), confirm=32, calibrate=30)
    assert (len(confirmation), len(calibration)) == (8, 1)
    with pytest.raises(StrataError, match=r"Found 8 usable.*1 short.*--context \(the longest short one has 4 tokens"):
        split([*texts(8), "short"])


def rows_of(*lengths):
    """Ids that begin with their row's number."""
    return [[number + 1, *range(100, 99 + length)] for number, length in enumerate(lengths)]


def numbers(windows):
    return [int(window.tokens[0]) - 1 for window in windows]


def test_the_longest_documents_beyond_the_window_make_up_for_too_few_full_ones():
    maker = WindowMaker(None, 64, 320, beyond=20)
    windows = maker.take(Data(rows_of(30, 21, 90, 22, 50, 64, 40)), 5, 1, "")
    assert [(len(w.tokens), w.context) for w in windows] == [(64, 0), (64, 0), (50, 64), (40, 64), (30, 64)]
    assert maker.passed_over["short"] == 2
    assert numbers(WindowMaker(None, 64, 320, beyond=20).take(Data(rows_of(21, 22)), 5, 1, "")) == [1]


def test_shorter_documents_do_not_dilute_enough_full_ones():
    windows = WindowMaker(None, 64, 320, beyond=20).take(Data(rows_of(*[50, 64] * 32)), 470, 8, "")
    assert numbers(windows) == list(range(1, 64, 2))


def test_documents_within_the_window_are_told_a_window_that_they_pass():
    with pytest.raises(StrataError, match=r"Found 0 .* beyond the first 132.*--window 16` \(the longest.* 109 tokens"):
        WindowMaker(None, 1024, 320, beyond=132).take(Data(rows_of(*range(100, 110))), 32, 8, "")


def comparable(rows, calibrate, least=1, other=None, chosen=()):
    maker, counts = WindowMaker(None, 64, 320, chosen, beyond=20), {"confirm": 32, "calibrate": calibrate}
    parts = split_comparably(maker, Data(rows), other and Data(other), **counts, at_least=8, calibrate_at_least=least)
    return *parts, maker.notes


@pytest.mark.parametrize("lengths", [[64] * 70, [64] * 23, [22 + 7 * n % 50 for n in range(70)]], ids=len)
def test_the_confirmation_is_the_same_whatever_calibration_takes(lengths):
    rows = rows_of(*lengths)
    confirmation, calibration, _ = comparable(rows, 8)
    audited = [digest for window in calibration for digest in window.hashes]
    runs = [comparable(rows, count, min(count, 1)) for count in (0, 2, 24)]
    runs += [comparable(rows, 4, other=[[300, *row] for row in rows]), comparable(rows, 8, 0, chosen=audited)]
    for same, calibrating, _ in runs:
        assert numbers(same) == numbers(confirmation)
        assert len({window.tokens_sha256 for window in [*same, *calibrating]}) == len(same) + len(calibrating)
    assert set(numbers(runs[-1][1])).isdisjoint(numbers(calibration))
    assert len(runs[2][1]) == min(24, len(rows) - len(confirmation))


@pytest.mark.parametrize(("supply", "sizes"), [(9, [8, 1]), (14, [12, 2]), (39, [32, 7]), (70, [32, 8])])
def test_the_default_counts_are_shared_in_proportion(supply, sizes):
    assert list(map(len, comparable(rows_of(*[64] * supply), 8)[:2])) == sizes


def test_calibration_takes_from_the_confirmation_only_what_it_cannot_do_without_and_says_so():
    confirmation, calibration, (note,) = comparable(rows_of(*[64] * 20), 24, least=9)
    assert sorted(numbers(confirmation) + numbers(calibration)) == list(range(20))
    assert (len(calibration), "only 11 are left to confirm on, not the 16" in note) == (9, True)


def test_documents_that_chose_the_plan_are_replaced():
    first = WindowMaker(None, 64, 320).take(Data(rows := rows_of(*[64] * 70)), 8, 1, "")
    assert numbers(comparable(rows, 0, 0, chosen=[w.tokens_sha256 for w in first])[0]) == list(range(8, 40))


def test_a_wrapped_book_is_told_how_it_was_read(tmp_path):
    (tmp_path / "book.txt").write_text("a short line\n" * 100)
    with pytest.raises(StrataError, match="one document for each line; --sample-by"):
        split(tmp_path / "book.txt")


@pytest.mark.parametrize("bad", [320, -100])
def test_an_id_outside_the_vocabulary_names_its_file_and_row(tmp_path, bad):
    ids = np.arange(300).reshape(3, 100)
    ids[2, 70] = bad
    np.savez(tmp_path / "a.npz", x=ids)
    with pytest.raises(StrataError, match=f"a.npz, array 'x', row 2: the id {bad} at position 70 is outside"):
        WindowMaker(None, 64, 320).take(Data(tmp_path / "a.npz"), 8, 1, "")


def test_windows_are_not_kept_in_memory(tmp_path):
    np.save(tmp_path / "a.npy", ids := np.random.default_rng(0).integers(320, size=(500, 8192)))
    tracemalloc.start()
    windows = WindowMaker(None, 8192, 320).take(Data(tmp_path / "a.npy"), 500, 1, "")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < ids.nbytes / 4
    assert np.array_equal([window.tokens for window in windows], ids)


@pytest.mark.parametrize(
    ("ids", "real"),
    [
        ([5, 6, 7, 0, 0], [5, 6, 7]),
        ([9, 9, 5, 6, 7], [5, 6, 7]),
        ([5, 6, 7, -100, -100], [5, 6, 7]),
        ([5, 6, 7] + [8] * 64, [5, 6, 7]),
        ([0] * 9, []),
        ([9, 5, 0, 0, 6, 9], [9, 5, 0, 0, 6, 9]),
        ([5] + [8] * 63, [5] + [8] * 63),
    ],
)
def test_without_a_mask_a_run_at_either_end_is_padding(ids, real):
    tokenizer, notes = SimpleNamespace(pad_token_id=None, eos_token_id=9), []
    (document,) = Data([ids]).documents()
    assert encode(document, tokenizer, 100, 320, notes.append).tokens.tolist() == real
    assert len(notes) == (ids != real)


def test_ids_that_a_mask_calls_real_are_kept():
    (document,) = Data([{"input_ids": [5, 0, 0], "attention_mask": [1, 1, 1]}]).documents()
    assert encode(document, None, 100, 320).tokens.tolist() == [5, 0, 0]


def test_padding_never_fills_a_window_and_the_maker_says_so_once(tmp_path):
    ids = np.arange(1, 301).reshape(3, 100)
    ids[1:, 10:] = 0
    np.save(tmp_path / "a.npy", ids)
    maker = WindowMaker(None, 64, 320)
    assert [window.tokens[0] for window in maker.take(Data(tmp_path / "a.npy"), 3, 1, "")] == [1]
    assert (maker.passed_over["short"], ["cut as padding" in note for note in maker.notes]) == (2, [True])


def test_a_report_names_the_files_that_were_left_out(tmp_path):
    (data := tmp_path / "data").mkdir()
    (data / "a.jsonl").write_text(jsonl({"text": text} for text in texts(8)))
    (data / "b.xlsx").touch()
    options = {"context": 64, "documents": 8, "store": False, "plan": tmp_path / "plan.json"}
    options["plan"].write_text(json.dumps({"head_modes": [["LOCAL", "GLOBAL"]] * 3, "local_window": 8}))
    report = evaluate_perplexity(save_source(tmp_path / "model"), data=data, **options)
    assert "Left out of the folder, as in no format that can be read: 'b.xlsx' (1 in all)." in report.notes
