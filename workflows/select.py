"""`strata select`: choose a plan from an audit, or from the sensitivities of `strata shrink`."""

from dataclasses import fields, replace
from pathlib import Path

from strata.configuration_strata import CALIBRATION_FILE
from strata.convert.formats import file_sha256
from strata.convert.output import FileDestination
from strata.display.head_map import head_map
from strata.display.notebook import as_html
from strata.errors_strata import StrataError
from strata.eval.plan_words import plan_rows
from strata.plan_strata import Plan
from strata.quantization_strata import Calibration
from strata.selection.constraints import Constraints
from strata.selection.headquotient.audit import Audit, read_audit
from strata.selection.headquotient.select import Budget, select_plan
from strata.selection.knapsack import Knapsack
from strata.selection.restrictions import with_graph_marks
from strata.selection.search import estimated
from strata.selection.sensitivities import PRICES_FILE, read_prices
from strata.workflows.option_types import takes
from strata.workflows.options import BudgetOptions, ConstraintOptions, SelectOptions


class SelectedPlan(Plan):
    """A plan that a notebook can show."""

    def _repr_html_(self) -> str:
        return as_html(plan_rows(self), {"The head map": head_map(self)})


def constraints_of(options: ConstraintOptions) -> Constraints:
    return Constraints(**{field.name: getattr(options, field.name) for field in fields(Constraints)})


def budget_of(options: BudgetOptions) -> Budget:
    flags = {field.name for field in fields(Budget)} - {"spare_kl"}
    return Budget(**{name: getattr(options, name) for name in flags})


def read_and_select(options: SelectOptions) -> tuple[Audit, Plan]:
    destination = None if options.out is None else FileDestination(options.out, options.overwrite, options.inputs)
    audit = options.audit if isinstance(options.audit, Audit) else read_audit(options.audit)
    asked, seed = budget_of(options), audit.seed if options.seed is None else options.seed
    plan = select_plan(audit, asked, asked.count(audit.shape), seed, options.exact)
    if destination is not None:
        destination.write(plan.to_dict())
    return audit, plan


def select_by_sensitivities(options: SelectOptions) -> tuple[Plan, float]:
    """With how many times smaller the plan really is. Its calibration is written beside it."""
    destination = None if options.out is None else FileDestination(options.out, options.overwrite, options.inputs)
    path = Path() if isinstance(options.audit, Audit) else Path(options.audit).expanduser()
    if isinstance(options.audit, Audit) or not (path := path / PRICES_FILE if path.is_dir() else path).is_file():
        raise StrataError(
            f"--times needs a folder of `strata shrink`, with its {PRICES_FILE}. An audit takes --fraction."
        )
    sensitivities, record, sha256 = read_prices(path)
    space = sensitivities.space
    calibration = Calibration.read(path.with_name(CALIBRATION_FILE), sha256) if sha256 else None
    knapsack = Knapsack.of(sensitivities, constraints_of(options))
    chosen = knapsack.solve(space.budget(options.times, knapsack.sizes))
    plan = with_graph_marks(space.plan(chosen, calibration), space, options.graph_heads)
    plan = replace(plan, selection=estimated(record, sensitivities, chosen))
    if destination is not None:
        if isinstance(plan.fields.calibration, Calibration):
            _write_beside(destination.path, plan.fields.calibration)
        destination.write(plan.to_dict())
    return plan, space.source_bytes / space.size(chosen)


def _write_beside(plan_file: Path, calibration: Calibration) -> None:
    """Another calibration there is never replaced, since other plans may need it."""
    if (path := plan_file.with_name(CALIBRATION_FILE)).exists():
        if not path.is_file() or file_sha256(path) != calibration.sha256:
            raise StrataError(f"{path} exists, and is another plan's calibration. Choose an --out in another folder.")
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    calibration.write(path)


@takes(SelectOptions)
def select(options: SelectOptions) -> Plan:
    """Choose the local heads from an audit, without the model.

    Raises:
        StrataError: On bad input, an impossible budget or conflicting constraints. `out` is not written then.
    """
    plan = read_and_select(options)[1] if options.times is None else select_by_sensitivities(options)[0]
    return SelectedPlan(plan.layers, plan.fields, plan.selection)
