"""Graphs from CoNLL-U."""

import gzip
from pathlib import Path

import pytest

from strata import StrataError
from strata.corpus import Data, read_conllu, treebank
from strata.corpus.treebank import count_roles

from helpers.sources import tiny_tokenizer

SHARED = Path(__file__).parents[3] / "shared" / "data"
ROWS = [
    "1 Anna Anna PROPN _ _ 2 nsubj _ _ _ ARG0 _",
    "2 said say VERB _ _ 0 root _ _ say.01 V _",
    "3 Omar Omar PROPN _ _ 4 nsubj:pass _ _ _ _ ARG0",
    "4 left leave VERB _ _ 2 ccomp _ _ leave.01 ARG1 V",
    "4.1 went go VERB _ _ _ _ _ _",
    "5 early early ADV _ _ 4 advmod _ _ _ _ ARGM-TMP",
    "6 today today ADV _ _ 4 advmod _ SpaceAfter=No _ _ ARGM-TMP",
    "7 . . PUNCT _ _ 2 punct _ _ _ _ _",
]
TEXT = "Anna said  Omar left early today."


def conllu(rows=ROWS, columns=None, text=TEXT):
    return (
        (f"# text = {text}\n" if text else "") + "".join("\t".join(row.split()[:columns]) + "\n" for row in rows) + "\n"
    )


def read(tmp_path, content, name="graphs.conllu"):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_conllu(tmp_path / name)


def spelled(sentence):
    """Each event's word, with the word that each of its roles reads."""
    graph = sentence.graph
    words = {node.id: sentence.text[slice(*node.span)] for node in graph.nodes}
    return {words[e.node]: {r: words[next(iter(graph.follow(e.id, [r])))] for r in e.roles} for e in graph.events}


def test_propbank_columns_give_roles_and_nested_events(tmp_path):
    first, second = read(tmp_path, conllu() * 2)
    assert spelled(first) == {"said": {"ARG0": "Anna", "ARG1": "left"}, "left": {"ARG0": "Omar", "ARGM-TMP": "early"}}
    assert (first.text, first.repeated, first.origin[-6:]) == (TEXT, 1, "line 2")
    assert first.graph.follow("s1.e2", ["ARG1", "ARG0"]) == {"s1.w3": 1}
    assert first.graph.events_by_id.keys().isdisjoint(second.graph.events_by_id)


@pytest.mark.parametrize("separator", ["\t", "  "])
def test_universal_propositions_in_german_flag_their_predicates_in_column_9(tmp_path, separator):
    rows = [
        "1 Anna Anna PROPN NE _ 2 nsubj _ _ A0 A0",
        "2 will wollen VERB VMFIN _ 0 root Y want.01 _ _",
        "3-4 im _ _ _ _ _ _ _ _",
        "3 in in ADP APPR _ 5 case _ _ _ _",
        "4 dem der DET ART _ 5 det _ _ _ _",
        "5 Süden Süden NOUN NN _ 6 nmod _ _ _ AM-LOC",
        "6 wohnen wohnen VERB VVINF _ 2 xcomp Y live.01 A1 _",
    ]
    content = "# sent_id s1/de\n" + conllu(["1 Danke Dank NOUN NN _ 0 root _ _"], text=None) + conllu(rows, text=None)
    first, second = read(tmp_path, content.replace("\t", separator))
    assert (first.graph.events, second.text) == ((), "Anna will im Süden wohnen")
    assert spelled(second) == {
        "will": {"ARG0": "Anna", "ARG1": "wohnen"},
        "wohnen": {"ARG0": "Anna", "ARGM-LOC": "Süden"},
    }


def test_a_treebank_above_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(treebank, "MAX_TREEBANK_SIZE", 10_000)
    with pytest.raises(StrataError, match="longer than the limit of 10,000 characters for a treebank"):
        read(tmp_path, gzip.compress(conllu().encode() * 100), "graphs.conllu.gz")


def test_plain_dependencies_give_their_relations(tmp_path):
    (sentence,) = read(tmp_path, conllu(columns=10, text=None))
    assert sentence.text == "Anna said Omar left early today."
    assert spelled(sentence) == {
        "said": {"nsubj": "Anna", "ccomp": "left"},
        "left": {"nsubj": "Omar", "advmod": "early"},
    }


def test_a_sentence_without_roles_gets_no_relations_in_a_file_with_roles(tmp_path):
    assert read(tmp_path, conllu() + "# propbank = no-up\n" + conllu(columns=10))[1].graph.events == ()


def test_the_words_of_a_multiword_token_lie_inside_it(tmp_path):
    rows = [
        "1-2 дайынбыз _ _ _ _ _ _ _ _",
        "1 дайын _ ADJ _ _ 0 root _ _",
        "2 быз _ AUX _ _ 1 cop _ _",
        "3-4 du _ _ _ _ _ _ _ _",
        "3 de _ ADP _ _ 4 case _ _",
        "4 le _ PRON _ _ 1 obl _ _",
    ]
    assert spelled(*read(tmp_path, conllu(rows, text="дайынбыз du"))) == {"дайын": {"cop": "быз", "obl": "du"}}


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: gzip.compress(text.encode()),
        lambda text: text.rstrip(),
        lambda text: text.replace("\t", "    "),
        lambda text: text.replace("\n", "\t\t\n"),
        lambda text: "\n\n" + text.replace("\n\n", "\n\n\n\ufeff"),
    ],
    ids=["windows", "utf-16", "gzip", "no last line end", "spaces", "a spreadsheet's padding", "joined files"],
)
def test_a_file_as_people_save_it_gives_the_same_graphs(tmp_path, save):
    clean, saved = read(tmp_path, conllu() * 2), read(tmp_path, save(conllu() * 2))
    assert [(one.text, one.graph) for one in saved] == [(one.text, one.graph) for one in clean]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (conllu(columns=8), "line 2 has 8 columns, where CoNLL-U has 10"),
        (conllu(columns=12), "line 2 has 1 role columns, but its sentence has 2 predicates"),
        (conllu().replace("3\tOmar", "three\tOmar"), "line 4 is not CoNLL-U"),
        (conllu(text=None).rstrip() + "\n" + conllu(text=None), "line 9 has the id 1, where 8 is due"),
        (conllu(columns=10).replace("4\tadvmod", "9\tadvmod"), "line 7 has the head 9, but its sentence has 7 words"),
        ("# only a comment\n", "holds no sentence"),
    ],
)
def test_a_broken_file_is_refused_with_its_line(tmp_path, content, message):
    with pytest.raises(StrataError, match=message):
        read(tmp_path, content)


def test_a_treebank_is_no_text_for_perplexity(tmp_path):
    read(tmp_path, conllu())
    with pytest.raises(StrataError, match="holds graphs, not documents"):
        Data(tmp_path / "graphs.conllu").documents()


@pytest.mark.parametrize(
    ("name", "commonest"), [("en_ewt-up-dev", "ARG1"), ("en_ewt-up-test", "ARG1"), ("kk_ktb-ud-test", "nsubj")]
)
def test_real_treebanks_parse_and_anchor(name, commonest):
    if not (path := SHARED / f"{name}.conllu.gz").exists():
        pytest.skip(f"{path.name} is not at hand")
    sentences, tokenizer = read_conllu(path), tiny_tokenizer()
    assert len(sentences) == gzip.decompress(path.read_bytes()).count(b"# sent_id")
    assert count_roles(sentences).most_common(1)[0][0] == commonest
    for sentence in sentences[::10]:
        sentence.graph.anchored(sentence.text, tokenizer).check()
