"""`strata eval tasks`: does the model still answer?"""

from strata.convert.output import Destination
from strata.eval.report import Report
from strata.workflows.advice import advise
from strata.workflows.confirm import prepare
from strata.workflows.forecast import forecast_checks
from strata.workflows.loading import Job
from strata.workflows.option_types import takes
from strata.workflows.options import EvalTasksOptions
from strata.workflows.questions import ask_all
from strata.workflows.reporting import write_results
from strata.workflows.verdict import conclude


@takes(EvalTasksOptions)
def evaluate_tasks(options: EvalTasksOptions) -> Report:
    """Ask `model` and its reference the same questions, and compare their answers in pairs.

    The questions are those of `tasks`, which may also be a dataset or a list of records, or else every built-in task,
    planted in `data`. The verdict is undecided if the reference gets too few right. Under `torchrun`, every
    process must make the same call.

    Raises:
        StrataError: On bad input, or questions that could not fail. `out` is not written then.
    """
    job = Job.start(options, distributed=True)
    destination = job.claim_if_asked(Destination, options.out)
    prepared = prepare(options, job, retrieval=False, reads_text=options.tasks is None)
    pair, check, report, runner = prepared.pair, prepared.tasks, prepared.report, job.runner
    questions = check.given or check.plant(prepared.windows, check.count, options.seed)
    runner.processes.check_same("weights, plan or dtype", (pair.reference.key, pair.candidate.key))
    runner.processes.check_same("options", options.seed)
    if questions.built_in:
        pair.check_can_fail(prepared.windows)
    forecast_checks(pair, prepared.windows, check.context, runner, check=check)
    runner.say_how_to_resume()
    report = ask_all(check.source, pair, questions, runner, options.seed).added_to(report)
    report = advise(conclude(report, check.source.config), prepared.options)
    if destination is not None:
        write_results(destination, report)
    return report
