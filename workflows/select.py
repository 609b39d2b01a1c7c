"""`strata select`: choose the local heads from an audit."""

from dataclasses import fields

from strata.convert.output import FileDestination
from strata.convert.plan import Plan
from strata.selection.audit import Audit, read_audit
from strata.selection.select import Constraints, select_plan
from strata.workflows.option_types import takes
from strata.workflows.options import BudgetOptions, SelectOptions


def constraints_of(options: BudgetOptions) -> Constraints:
    return Constraints(**{field.name: getattr(options, field.name) for field in fields(Constraints)})


def read_and_select(options: SelectOptions) -> tuple[Audit, Plan]:
    destination = None if options.out is None else FileDestination(options.out, options.overwrite, options.inputs)
    audit = options.audit if isinstance(options.audit, Audit) else read_audit(options.audit)
    asked, seed = constraints_of(options), audit.seed if options.seed is None else options.seed
    plan = select_plan(audit, asked, asked.count(audit.shape), seed, options.exact)
    if destination is not None:
        destination.write(plan.to_dict())
    return audit, plan


@takes(SelectOptions)
def select(options: SelectOptions) -> Plan:
    """Choose the local heads from an audit, without the model.

    Raises:
        StrataError: On bad input, an impossible budget or conflicting constraints. `out` is not written then.
    """
    return read_and_select(options)[1]
