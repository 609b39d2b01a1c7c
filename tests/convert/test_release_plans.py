"""A plan means the same in every form that it may be written in."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from strata import StrataError
from strata.convert.release.plans import Grid, agree, statements

from helpers.releases import MODES, G, L, P, heads

CODES = {G: 0, L: 1, P: 2}


def read(tree, layers=3, width=4):
    return agree(statements(tree, "plan.json", grid := Grid(layers, width)), grid)


def flat(modes, *wanted):
    return [layer * len(modes[0]) + head for layer, head in heads(modes, *wanted)]


def records(modes, *wanted):
    return [{"layer": layer, "head": head} for layer, head in heads(modes, *wanted)]


def by_layer(row, *wanted):
    return [head for head, mode in enumerate(row) if mode in wanted]


FORMS = {
    "matrix": lambda m: m,
    "nested, in lower case": lambda m: {"plan": {"headModes": [[mode.lower() for mode in row] for row in m]}},
    "flat modes": lambda m: {"modes": [mode for row in m for mode in row]},
    "codes": lambda m: {"head_modes": [[CODES[mode] for mode in row] for row in m]},
    "codes with a legend": lambda m: {
        "mode_names": [P, G, L],
        "modes": [[[P, G, L].index(x) for x in row] for row in m],
    },
    "records with modes": lambda m: [{"layer": a, "head": b, "mode": m[a][b]} for a, b in heads(m, L, P)],
    "records of every head": lambda m: {
        "heads": [{"Layer": a, "KV_Head": b, "mode": m[a][b]} for a, b in heads(m, G, L, P)]
    },
    "triples": lambda m: {"assignment": [[a, b, m[a][b]] for a, b in heads(m, L, P)]},
    "two lists of records": lambda m: {"local_heads": records(m, L), "graph_heads": records(m, P), "count": 96},
    "flat indices": lambda m: {"selected": flat(m, L, P), "local_graph_heads": flat(m, P), "candidates": [0]},
    "flat indices as text": lambda m: {"localized_head_ids": list(map(str, flat(m, L, P))), "graph": flat(m, P)},
    "by mode": lambda m: {"modes": {mode: flat(m, mode) for mode in CODES}, "counts": {G: 1}},
    "global and graph": lambda m: {"global_heads": records(m, G), "graph_heads": records(m, P)},
    "named heads": lambda m: {"assignments": {f"L{a}H{b}": m[a][b] for a, b in heads(m, L, P)}},
    "lists of names": lambda m: {"local": [f"{a}:{b}" for a, b in heads(m, L)], "graph": flat(m, P)},
    "by layer": lambda m: {
        "local_heads": {str(a): by_layer(row, L, P) for a, row in enumerate(m)},
        "graph": flat(m, P),
    },
    "layer records": lambda m: {
        "layers": [
            {"layer": a, "local_heads": by_layer(row, L), "graph_heads": by_layer(row, P)} for a, row in enumerate(m)
        ]
    },
    "mask": lambda m: {"local_mask": [[mode != G for mode in row] for row in m], "graph_heads": flat(m, P)},
}


@st.composite
def plans(draw):
    layers, width = draw(st.integers(2, 5)), draw(st.integers(4, 6))
    return [[draw(st.sampled_from([G, L, P][: 2 + (a == layers - 1)])) for _ in range(width)] for a in range(layers)]


@given(plans())
def test_every_form_gives_the_same_modes(modes):
    for name, form in FORMS.items():
        assert read(form(modes), len(modes), len(modes[0])) == modes, name


def test_pairs_and_lists_by_layer_are_told_apart():
    assert read({"selected": [list(head) for head in heads(MODES, L, P)], "graph": [[2, 0], [2, 3]]}) == MODES
    assert read({"selected": [by_layer(row, L, P) for row in MODES], "graph": [[], [], [0, 3]]}) == MODES
    with pytest.raises(StrataError, match=r"as \[layer, head\] pairs, or as one list for each layer"):
        read({"selected": [[0, 1], [1, 2], [2, 3]]})


def test_numbers_without_a_legend_are_an_assumption():
    told = [
        statements(FORMS[form](MODES), "plan.json", Grid(3, 4))[0].assumption
        for form in ("codes", "codes with a legend")
    ]
    assert told == ["In plan.json: head_modes, 0 is GLOBAL, 1 is LOCAL and 2 is LOCAL_GRAPH.", None]


@pytest.mark.parametrize(
    ("tree", "message"),
    [
        ({"selected": [12]}, "plan.json: selected: it lists layer 3, head 0, but this model has 3 layers"),
        ({"selected": [-1]}, "it lists layer -1"),
        ({"selected": [{"layer": 0, "head": 4}]}, "layer 0, head 4"),
        ({"selected": [5, 5]}, "layer 1, head 1 twice"),
        ({"selected": [{"layer": 0, "head": 1.5}]}, "1.5 stands where"),
        ({"selected": [{"name": "x"}]}, "has no layer and head"),
        ({"head_modes": MODES[:2]}, "it has 2 rows"),
        ({"head_modes": [[G] * 5] * 3}, "layer 0 has 5 modes"),
        ({"head_modes": [[G, G, G, "SPARSE"]] * 3}, "unknown mode 'SPARSE'"),
        ({"selected": [0], "graph": [0]}, "only the final layer"),
        ({"head_modes": MODES, "local_heads": [0]}, "disagree on layer 0, head 0"),
    ],
)
def test_a_plan_that_does_not_fit_is_refused(tree, message):
    with pytest.raises(StrataError, match=message):
        read(tree)
