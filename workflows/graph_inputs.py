"""What `strata graph train` reads and checks before the weights: text or treebanks, programs and cases."""

from dataclasses import replace
from typing import NamedTuple

from strata.configuration_strata import GLOBAL
from strata.convert.plan import Plan
from strata.convert.source import Source
from strata.corpus import Data, Sentence, WindowMaker, Windows, read_conllu, split_corpus
from strata.corpus.treebank import count_roles, is_treebank
from strata.errors_strata import StrataError
from strata.eval.recall import ProbeGrid
from strata.eval.semantic.cases import TRAINING, Pack
from strata.eval.semantic.wording import Program
from strata.eval.statistics import MIN_DOCUMENTS
from strata.graph_training.programs import choose_programs
from strata.graph_training.train import training_shapes
from strata.workflows.graph_options import GraphOptions
from strata.workflows.notes import text_notes
from strata.workflows.options import other_part
from strata.workflows.semantic import HeldOut, Material, case_source, hashes_of, held_out_cases, needs_tokenizer

_TRAINING_DOCUMENTS = 32
_HELD_OUT_SENTENCES = 4  # one in so many, when one treebank both trains and confirms


class Texts(NamedTuple):
    """Documents. Where treebanks give the cases, the built-in text stands in for the checks that need documents."""

    training: Windows
    confirmation: Windows
    confirmation_data: Data
    maker: WindowMaker


class Inputs(NamedTuple):
    heads: int
    missing: int  # how many of those are still global
    programs: list[Program]
    packs: list[Pack]  # to train on
    role_tokens: list[int]
    name: str
    hashes: list[str]
    coverage: float | None
    held_out: HeldOut
    texts: Texts | None  # None if no documents are needed


def _sources(options: GraphOptions) -> tuple[Data, Data | None]:
    """To train and to confirm on. None shares out the first."""
    training = options.text
    confirming = other_part(training, options.confirmation_data, options.confirmation_split, None)
    return training, confirming and replace(confirming, language_column=options.language_column)


def _read_treebanks(training: Data, confirming: Data | None) -> tuple[list[Sentence] | None, list[Sentence] | None]:
    """None for a source that is text. One file is shared out by its sentences' text, so no repeat is on both sides."""
    first, second = (
        read_conllu(str(data.source)) if data and is_treebank(data.source) else None for data in (training, confirming)
    )
    if first is None or confirming is not None:
        return first, second
    sides: tuple[list[Sentence], list[Sentence]] = [], []
    for sentence in first:
        sides[int(sentence.digest, 16) % _HELD_OUT_SENTENCES == 0].append(sentence)
    return sides


def _read_texts(training: Data, confirming: Data | None, maker: WindowMaker, documents: int, at_least: int) -> Texts:
    sources = (training, None) if confirming is None else (confirming, training)
    confirmation, taken = split_corpus(
        maker, *sources, confirm=documents, calibrate=_TRAINING_DOCUMENTS, at_least=at_least, purpose="training"
    )
    return Texts(taken, confirmation, confirming or training, maker)


def read_inputs(source: Source, plan: Plan, context: int, given: list[Program] | None, options: GraphOptions) -> Inputs:
    """Treebanks come first: their roles decide the heads, and those whether documents are needed."""
    config, (training, confirming), seed = source.config, _sources(options), options.seed
    sentences, unseen = _read_treebanks(training, confirming)
    if (roles := None if sentences is None else count_roles(sentences)) is not None and not roles:
        raise StrataError(f"{training.name} has no edge to train on: no PropBank role, and no dependent of a verb.")
    heads, programs = choose_programs(config, options.graph_heads, given, roles)
    if missing := max(heads - sum(mode != GLOBAL for mode in plan.head_modes[-1]), 0):
        ProbeGrid(context, config.local_window, config.sink_tokens)  # refuses now what the recall check would

    texts, confirmed_on = None, confirming or training
    if missing or sentences is None or unseen is None:
        skipped = plan.selection.document_hashes if missing and plan.selection else ()
        maker = WindowMaker(needs_tokenizer(source), context, config.vocab_size, skipped)
        sources = training if sentences is None else Data(), confirming if unseen is None else None
        texts = _read_texts(*sources, maker, options.documents, MIN_DOCUMENTS if missing else 1)
    taught: Material = texts.training if texts and sentences is None else sentences or []
    asked: Material = texts.confirmation if texts and unseen is None else unseen or []

    hashes = list(dict.fromkeys(digest for item in taught for digest in hashes_of(item)))
    held_out = held_out_cases(source, programs, confirmed_on, asked, hashes, context, options.cases, seed)
    if texts:
        held_out = held_out._replace(notes=text_notes(confirmed_on, texts.maker, {}) + held_out.notes)
    if options.attribution and (windows := len(held_out.cases.main)) < MIN_DOCUMENTS:
        raise StrataError(
            f"--attribution resamples windows and needs {MIN_DOCUMENTS}, but the cases fill {windows}. "
            "Raise --semantic-examples."
        )
    lessons = case_source(source, programs, taught, training.name, held_out=False)
    if not (packs := lessons.make(TRAINING, training_shapes(context), options.training_examples, seed)):
        raise StrataError(f"{training.name} gives no case: fewer than two sentences have an edge to read.")
    return Inputs(
        heads,
        missing,
        programs,
        packs,
        lessons.packer.role_tokens,
        training.name,
        hashes,
        lessons.coverage,
        held_out,
        texts,
    )
