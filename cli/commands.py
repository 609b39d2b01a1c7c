"""The commands. Each names its options, calls one workflow, and says how to print the result."""

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import strata
from strata.cli import printing
from strata.cli.flags import PASSED_ON, REQUIRED, flags_of
from strata.cli.printing import Output
from strata.errors_strata import StrataError
from strata.workflows import options
from strata.workflows.option_types import Declared, Group, Option, Options

Keywords = dict[str, Any]
Run = Callable[[Keywords], Output]


class Entry(NamedTuple):
    options: type[Options]
    flags: list[Declared]
    run: Run


COMMANDS: dict[str, Entry] = {}
GROUPS = {"eval": "Run one confirmation.", "graph": "Heads that read a predicate graph."}


def command(
    name: str, takes: type[Options], without: Collection[str] = (), more: Sequence[Declared] = ()
) -> Callable[[Run], Run]:
    """The function's docstring is the command's help. `without` names options that it has no use for."""

    def add(run: Run) -> Run:
        COMMANDS[name] = Entry(takes, flags_of(takes, without, more), run)
        return run

    return add


def _out(takes: type[Options], default: Any) -> Declared:
    """For a command that needs `--out` where its function does not, or the other way round."""
    return next(option for option in takes.declared() if option.name == "out")._replace(default=default)


_PREVIEW = Declared("dry_run", bool, False, Option("Only say what it would take and could save. It needs no weights."))


@command("shrink", options.ShrinkOptions, more=[_out(options.ShrinkOptions, None), _PREVIEW])
def shrink(keywords: Keywords) -> Output:
    """Give each KV head the window and the bits that it needs, confirm what that costs, and write the model."""
    if keywords.pop(_PREVIEW.name, False):
        keywords.setdefault("out", ".")  # which it does not touch
        preview = strata.preview_shrink(**keywords)
        return Output(preview, preview.rows(), names_out=False)
    if "out" not in keywords:
        raise StrataError("--out is missing. Name the folder to write.")
    return printing.of_report(strata.shrink(**keywords), keywords.get("out"))


@command("localize", options.LocalizeOptions)
def localize(keywords: Keywords) -> Output:
    """Make some KV heads local, compress the cache if asked, confirm what that costs, and write the model."""
    return printing.of_report(strata.localize(**keywords), keywords.get("out"))


@command("audit", options.AuditOptions, without=["language_column"], more=[_out(options.AuditOptions, REQUIRED)])
def audit(keywords: Keywords) -> Output:
    """Measure what each head and each pair would cost if local, and write an audit for `strata select`."""
    return printing.of_audit(strata.audit(**keywords))


@command("select", options.SelectOptions, more=[_out(options.SelectOptions, REQUIRED)])
def select(keywords: Keywords) -> Output:
    """Choose the local heads from an audit, and write a plan. It needs no model."""
    from strata.workflows.select import read_and_select, select_by_sensitivities

    if (asked := options.SelectOptions(**keywords)).times is not None:
        return printing.of_estimated_plan(*select_by_sensitivities(asked))
    return printing.of_plan(*read_and_select(asked))


_DRY_RUN = Declared("dry_run", bool, False, Option("Print where every tensor would go.", group=Group.RELEASE))


@command("convert", options.ConvertOptions, more=[_out(options.ConvertOptions, None), _DRY_RUN])
def convert(keywords: Keywords) -> Output:
    """Write a transformers model, or the published release, as a Strata folder."""
    if keywords.pop(_DRY_RUN.name, False):
        shared = {
            option.name: keywords[option.name] for option in options.ImportOptions.declared() if option.name in keywords
        }
        return printing.of_preview(strata.preview_import(keywords["model"], **shared))
    if "out" not in keywords:
        raise StrataError("--out is missing. Name the folder to write.")
    return printing.of_report(strata.convert_model(**keywords), keywords.get("out"))


@command("export", options.ExportOptions)
def export(keywords: Keywords) -> Output:
    """Write a Strata model as a stock checkpoint again. That drops its plan, which is left beside it."""
    return printing.of_export(strata.export(**keywords))


@command("verify", options.VerifyOptions)
def verify(keywords: Keywords) -> Output:
    """Check hashes, tensors, the plan and the mode counts, without building the model."""
    return printing.of_verification(strata.verify(**keywords))


@command("push", options.PushOptions)
def push(keywords: Keywords) -> Output:
    """Verify a folder, and upload it to the Hub in one commit."""
    return printing.of_upload(strata.push(**keywords))


@command("serve", options.ServeOptions, without=["json"], more=[PASSED_ON])
def serve(keywords: Keywords) -> Output:
    """Answer OpenAI clients, through vLLM or `transformers serve`."""
    from strata.workflows.serve import prepare

    arguments = keywords.pop(PASSED_ON.name, [])
    launch = prepare(options.ServeOptions(**keywords), arguments)
    printing.show(printing.of_launch(launch), None, as_json=False)
    launch.start()


@command("confirm", options.ConfirmOptions)
def confirm(keywords: Keywords) -> Output:
    """Confirm perplexity, recall, answers, replies and any graph adapter, in one report."""
    return printing.of_report(strata.confirm(**keywords), keywords.get("out"))


@command("profile", options.ProfileOptions)
def profile(keywords: Keywords) -> Output:
    """Time prefill and decode under a plan, beside the dense and the stock model."""
    return printing.of_profile(strata.profile(**keywords))


@command("modules", options.ModulesOptions, without=["language_column"])
def modules(keywords: Keywords) -> Output:
    """Find the heads or neurons that work together, and test whether those groups are real."""
    return printing.of_modules(strata.find_modules(**keywords))


_OF_PERPLEXITY = ("kl_documents", "margin", "max_perplexity")
_OF_RELEASE = ("release", "key_map", "max_perplexity")
_OF_CONFIRM = ("replies", "fp8", "semantic_examples")  # which turn one of its checks on or off, or size it
_OF_TASKS = ("tasks", "questions", "reply_tokens", "thinking_tokens", "generation")
_OF_PLANTING = ("contexts", "retrieval_documents")
_OF_REFERENCE = ("reference", "reference_revision", "trust_remote_code")


@command("eval ppl", options.ConfirmOptions, without=[*_OF_CONFIRM, *_OF_TASKS, *_OF_PLANTING])
def eval_ppl(keywords: Keywords) -> Output:
    """Compare perplexity with the reference's."""
    return printing.of_report(strata.evaluate_perplexity(**keywords), keywords.get("out"))


@command(
    "eval retrieval", options.ConfirmOptions, without=[*_OF_CONFIRM, *_OF_PERPLEXITY, *_OF_TASKS, "retrieval_documents"]
)
def eval_retrieval(keywords: Keywords) -> Output:
    """Compare recall from beyond the window with the reference's."""
    return printing.of_report(strata.evaluate_retrieval(**keywords), keywords.get("out"))


@command(
    "eval tasks", options.EvalTasksOptions, without=[*_OF_CONFIRM, *_OF_PERPLEXITY, "retrieval_documents", "generation"]
)
def eval_tasks(keywords: Keywords) -> Output:
    """Ask your questions, or built-in ones planted in any text, and compare the answers with the reference's."""
    return printing.of_report(strata.evaluate_tasks(**keywords), keywords.get("out"))


@command("eval replies", options.EvalTasksOptions, without=[*_OF_CONFIRM, *_OF_PERPLEXITY, "retrieval_documents"])
def eval_replies(keywords: Keywords) -> Output:
    """Compare replies to your prompts, or to built-in requests, with the reference's. They need no answers."""
    return printing.of_report(strata.evaluate_replies(**keywords), keywords.get("out"))


@command(
    "eval semantic",
    options.ConfirmOptions,
    without=[
        *_OF_PERPLEXITY,
        *_OF_RELEASE,
        *_OF_REFERENCE,
        *_OF_TASKS,
        *_OF_PLANTING,
        "replies",
        "fp8",
        "skip_selection_documents",
    ],
)
def eval_semantic(keywords: Keywords) -> Output:
    """Ask for the roles of events beyond the window, under five controls. --data may be a CoNLL-U file."""
    return printing.of_report(strata.evaluate_semantic(**keywords), keywords.get("out"))


@command("eval sparse-v", options.SweepOptions, without=[*_OF_CONFIRM, *_OF_RELEASE, *_OF_TASKS, "sparse_v_threshold"])
def eval_sparse_v(keywords: Keywords) -> Output:
    """Sweep the threshold of sparse V: the rows skipped, the loss, and decoding speed."""
    return printing.of_report(strata.evaluate_sparse_v(**keywords), keywords.get("out"))


@command("graph train", options.GraphOptions)
def graph_train(keywords: Keywords) -> Output:
    """Give final-layer heads typed programs, train their adapter, confirm it, and write the model."""
    return printing.of_report(strata.train_graph(**keywords), keywords.get("out"))
