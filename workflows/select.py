"""`strata select`: choose the local heads from an audit."""

from pathlib import Path
from typing import Any

from strata.convert.output import FileDestination
from strata.convert.plan import Plan
from strata.selection.audit import Audit, read_audit
from strata.selection.select import select_plan
from strata.workflows.selection_options import SelectOptions


def select(audit: Audit | str | Path, out: str | Path | None = None, **options: Any) -> Plan:
    """Choose the local heads from an audit, without the model. The keywords are the fields of `SelectOptions`.

    Raises:
        StrataError: On bad input, an impossible budget or conflicting constraints. `out` is not written then.
    """
    chosen = SelectOptions(**options)
    destination = None if out is None else FileDestination(out, chosen.overwrite, [audit])
    found = audit if isinstance(audit, Audit) else read_audit(audit)
    seed = found.seed if chosen.seed is None else chosen.seed
    plan = select_plan(found, chosen, chosen.count(found.shape), seed, chosen.exact)
    if destination is not None:
        destination.write(plan.to_dict())
    return plan
