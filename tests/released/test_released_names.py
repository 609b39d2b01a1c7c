"""A program or a script that was written for release 0.1.0 finds every name, argument and flag that it had."""

import inspect
import pkgutil

import pytest
from transformers import AutoModelForCausalLM

import strata

from helpers.released import NAMES, read_json

RELEASE = read_json(NAMES)


def assert_takes(function, arguments, takes_options=False):
    """Positional arguments keep their places, all keep their names, and no new one is required."""
    positional, named = (part.split() for part in arguments.split("*"))
    found = {name: own for name, own in inspect.signature(function).parameters.items() if name not in ("self", "cls")}
    in_order = [name for name, own in found.items() if own.kind == own.POSITIONAL_OR_KEYWORD]
    required = [own for own in found.values() if own.default is own.empty and "VAR" not in own.kind.name]
    assert in_order[: len(positional)] == positional, function
    assert takes_options or not set(named) - found.keys(), function
    assert {own.name for own in required} <= {*positional, *named}, function


def test_the_package_exports_what_it_did():
    assert not set(RELEASE["all"]) - set(strata.__all__)
    assert issubclass(strata.VerificationError, strata.StrataError)
    assert issubclass(strata.StrataError, ValueError)


@pytest.mark.parametrize("path", RELEASE["names"])
def test_a_name_has_its_arguments_and_methods(path):
    thing, released = pkgutil.resolve_name(f"strata.{path}"), RELEASE["names"][path]
    if released["arguments"] is not None:
        assert_takes(thing, released["arguments"], takes_options=path in RELEASE["keywords"])
    for name, arguments in released.get("members", {}).items():
        member = getattr(thing, name)
        if arguments is not None:
            assert_takes(member, arguments)


@pytest.mark.parametrize("name", RELEASE["keywords"])
def test_a_function_takes_every_keyword(name, tmp_path, monkeypatch):
    """With all of them it gets as far as with none, which is to a missing input. An unknown one stops it sooner."""
    monkeypatch.chdir(tmp_path)
    keywords, positional = RELEASE["keywords"][name], RELEASE["names"][name]["arguments"].split("*")[0].split()
    required = [str(tmp_path / "missing"), "user/name"][: len(set(positional) - keywords.keys())]

    def refusal(**given):
        with pytest.raises((strata.StrataError, TypeError)) as caught:
            getattr(strata, name)(*required, **given)
        return str(caught.value)

    assert required[0] in refusal()
    assert refusal(**keywords) == refusal()
    assert "no_such_keyword" in refusal(no_such_keyword=1)


@pytest.mark.parametrize("words", RELEASE["commands"])
def test_a_command_takes_every_flag(words, command):
    """Flags are parsed before --help acts."""
    line = RELEASE["commands"][words].replace("=", "=1").split()
    status, out, err = command(*words.split(), *line, "--help")
    assert (status, "Usage" in out) == (0, True), err
    assert command(*words.split(), "--no-such-flag", "--help")[0] == 2


def test_the_config_has_its_fields_and_their_defaults():
    defaults = RELEASE["config"] | {"head_modes": [["GLOBAL"] * 16] * 24}
    for config in (strata.StrataConfig(), strata.StrataConfig(**RELEASE["config"])):
        assert {name: getattr(config, name) for name in defaults} == defaults
    assert not defaults.keys() - inspect.signature(strata.StrataConfig).parameters.keys()


def test_sparse_v_is_counted_under_its_names():
    sizes = {"vocab_size": 8, "hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    with AutoModelForCausalLM.from_config(strata.StrataConfig(**sizes)).counting_sparse_v() as tally:
        assert (tally.skipped, tally.dropped_mass) == (0, 0)


def test_the_evaluate_modules_have_their_names():
    with pytest.raises(strata.StrataError) as caught:
        strata.eval.load("none")
    assert [name for name in RELEASE["metrics"] if name in str(caught.value)] == RELEASE["metrics"]


def test_the_kernels_have_the_interface_that_released_checkpoints_ask_for():
    assert pkgutil.resolve_name("strata.kernels.interface.INTERFACE") == 1
