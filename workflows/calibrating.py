"""The calibration of bits that a command turns on, where no selection brings one."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from strata.convert.formats import MAX_PLAN_SIZE, read_json
from strata.convert.plan import backbone_sha256, tensors_of
from strata.corpus import Data, Window, tokens_sha256
from strata.errors_strata import StrataError
from strata.plan_strata import PLAIN, Plan, Selection
from strata.runtime.runner import Runner
from strata.runtime.scoring import StrataScorer, evaluating
from strata.selection.calibration import calibrate
from strata.selection.headquotient.select import also_chosen_on
from strata.workflows.reporting import describe_documents

_SAMPLES, _SAMPLED_TOKENS = 4, 256


def needs_calibration(plan: Plan, stored: Plan, plan_file: str | Path | None = None) -> bool:
    """Whether `plan` has bits and no calibration. Bits that were stored without one stay so, and keep their logits.

    They are stored in the model's own plan, `stored`, or in a `plan_file` that has "key_centers", as Strata writes it.
    """
    if plan.code != PLAIN:
        return False
    settings = stored.compression_settings
    if plan_file is not None:
        with suppress(StrataError):  # another tool's pattern need not be JSON
            content = read_json(Path(plan_file).expanduser(), MAX_PLAN_SIZE)
            if isinstance(content, dict) and "key_centers" in content:
                settings = content
    bits = {name: settings[name] for name in ("key_bits", "value_bits", "head_bits") if settings.get(name)}
    return not bits or any(plan.compression_settings.get(name) != value for name, value in bits.items())


@torch.no_grad()
def _sampled_windows(dense: StrataScorer, context: int, seed: int) -> list[Window]:
    """Text of the model's own, each from one random token."""
    model, generator = dense.model, torch.Generator().manual_seed(seed)
    ids = torch.randint(model.config.vocab_size, (_SAMPLES, 1), generator=generator)
    cache = model.new_cache(plan=dense.plan)
    with evaluating(model):
        while ids.shape[1] < min(context, _SAMPLED_TOKENS):
            logits = model(ids[:, -1:].to(model.device), cache=cache, plan=dense.plan).logits[:, -1].float().cpu()
            if not logits.softmax(-1).isfinite().all():
                raise StrataError(f"The model's logits are not finite in {model.dtype}. Try --dtype float32.")
            ids = torch.cat([ids, logits.softmax(-1).multinomial(1, generator=generator)], dim=1)
    return [Window(row, None, tokens_sha256(row), "sampled text") for row in ids]


def with_calibration_record(
    plan: Plan, dense: StrataScorer, windows: Sequence[Window], context: int, seed: int
) -> Plan:
    """No confirmation may take the documents that calibrated, even if the heads came with no record."""
    if plan.selection is None:
        heads = sum(layer.kv_heads for layer in plan.layers if not layer.window)
        record = Selection(
            method="heads as given",
            fraction=plan.local_heads / max(heads, 1),
            estimated_kl=None,
            seed=seed,
            audit_context=context,
            weights_sha256=dense.weights,
            document_hashes=[],
            backbone_sha256=backbone_sha256(tensors_of(dense.model)),
        )
        plan = replace(plan, selection=record)
    return also_chosen_on(plan, windows)


def calibrated(
    scorer: StrataScorer,
    context: int,
    runner: Runner,
    seed: int = 0,
    data: Data | None = None,
    windows: Sequence[Window] = (),
) -> tuple[Plan, dict[str, Any]]:
    """The scorer's plan with a calibration on these `windows` of `data`, and that text as a report describes it.

    The plan records the documents. With none, the model samples its own text, which no confirmation can meet.
    """
    dense = scorer.under(scorer.plan.dense())
    calibration = calibrate(dense, windows or _sampled_windows(dense, context, seed), context, runner)
    plan = scorer.plan.with_fields(calibration=calibration, key_centers=None)
    if data is None or not windows:
        return plan, {"sampled_texts": _SAMPLES}
    return with_calibration_record(plan, dense, windows, context, seed), describe_documents(data, windows)
