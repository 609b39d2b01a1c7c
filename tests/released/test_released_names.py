"""A program that follows the user docs of the released commit 86020ed finds every name that those docs show.

names.json lists them. In a list of arguments, `_` is a position whose name the docs do not give, and those after `*`
are given by keyword. A flag that takes a value ends in `=`. tests/slow/test_released_keys.py has the keys of results.
"""

import inspect
import pkgutil
from operator import attrgetter

import pytest

import strata

from helpers.released import NAMES, read_json

DOCUMENTED = read_json(NAMES)


def assert_takes(function, arguments):
    """Positional arguments keep their places, all keep their documented names, and no further one is required."""
    positional, keywords = (part.split() for part in arguments.split("*"))
    signature = inspect.signature(function)
    bound = signature.bind(*positional, **dict.fromkeys(keywords)).arguments
    assert not set(keywords) - bound.keys(), "`**kwargs` would swallow these"
    for name in set(positional) - {"_"}:
        assert bound[name] == name
    if positional:
        signature.bind(*positional)


def test_the_package_exports_the_documented_names():
    functions = [name for name in DOCUMENTED["functions"] if "." not in name]
    assert not {*DOCUMENTED["classes"].split(), *functions} - set(strata.__all__)
    assert all(inspect.isclass(getattr(strata, name)) for name in DOCUMENTED["classes"].split())
    assert issubclass(strata.VerificationError, strata.StrataError)
    assert issubclass(strata.StrataError, ValueError)


@pytest.mark.parametrize("name", DOCUMENTED["functions"])
def test_a_function_takes_its_documented_arguments(name):
    assert_takes(pkgutil.resolve_name(f"strata.{name}"), DOCUMENTED["functions"][name])


@pytest.mark.parametrize("name", DOCUMENTED["values"])
def test_a_keyword_takes_its_documented_values(name, tmp_path):
    """A job with such a value gets as far as its missing model. An unknown value stops it sooner."""

    def refusal(**keywords):
        with pytest.raises(strata.StrataError) as caught:
            getattr(strata, name)(tmp_path / "missing", out=tmp_path / "out", **keywords)
        return str(caught.value)

    plain = refusal()
    for keyword, values in DOCUMENTED["values"][name].items():
        assert [value for value in values if refusal(**{keyword: value}) != plain] == [], keyword
        assert refusal(**{keyword: "unknown"}) != plain, keyword


@pytest.mark.parametrize("words", [words for words in DOCUMENTED["commands"] if words != "serve"])
def test_a_command_takes_its_documented_flags(words, command):
    """Flags are parsed before --help acts."""
    line = DOCUMENTED["commands"][words].replace("=", "=1").split()
    status, out, err = command(*words.split(), *line, "--help")
    assert (status, "Usage" in out) == (0, True), err
    assert command(*words.split(), "--no-such-flag", "--help")[0] == 2


def test_serve_lists_its_documented_flags(command):
    """It would hand an unknown flag to the engine, so parsing proves nothing."""
    listed = command("serve", "--help")[1].split()
    assert not set(DOCUMENTED["commands"]["serve"].replace("=", "").split()) - set(listed)


def test_the_command_prints_its_version(command):
    status, out, _ = command("--version")
    assert (status, strata.__version__ in out) == (0, True)


def test_the_config_has_its_documented_fields_and_defaults():
    fields = DOCUMENTED["config"]
    assert not fields.keys() - inspect.signature(strata.StrataConfig).parameters.keys()
    defaults = fields | {"head_modes": [["GLOBAL"] * 16] * 24}
    for config in (strata.StrataConfig(), strata.StrataConfig(**fields)):
        assert {name: getattr(config, name) for name in defaults} == defaults


@pytest.fixture(scope="module")
def instances():
    sizes = {"vocab_size": 8, "hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    model = strata.StrataForCausalLM(strata.StrataConfig(**sizes, num_hidden_layers=1))
    graph = strata.PredicateGraph(nodes=[strata.Node("n1", token=0)], events=[], scopes=[])
    with model.counting_sparse_v() as tally:
        return {"model": model, "cache": model.new_cache(), "tally": tally, "graph": graph}


@pytest.mark.parametrize(
    ("kind", "name"), [(kind, name) for kind, members in DOCUMENTED["members"].items() for name in members]
)
def test_an_object_has_its_documented_member(kind, name, instances):
    member, arguments = attrgetter(name)(instances[kind]), DOCUMENTED["members"][kind][name]
    if arguments is None:
        assert not inspect.ismethod(member)
    else:
        assert_takes(member, arguments)


@pytest.mark.parametrize("name", DOCUMENTED["metrics"].split())
def test_an_evaluate_module_loads_by_its_documented_name(name):
    assert strata.eval.load(name).name == name
