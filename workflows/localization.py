"""The job behind `strata localize`: convert, audit, select, confirm, write."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

from strata.convert.folder import Destination
from strata.convert.hashes import check_plan_weights, tensors_of
from strata.convert.plan import Plan
from strata.convert.source import Source, open_source
from strata.corpus import WindowMaker
from strata.errors_strata import StrataError
from strata.eval.device import dtype_name, parse_device, parse_dtype
from strata.eval.report import Report
from strata.eval.runner import Runner
from strata.eval.scoring import check_reads_packed
from strata.selection.audit import AUDIT_FILE, Audit, Shape, read_audit
from strata.selection.key_centers import CENTER_DOCUMENTS
from strata.workflows.campaigns import Campaign, compare_campaigns, run_campaign, share_texts
from strata.workflows.finishing import describe_source, gather_credit, provenance, write_folder
from strata.workflows.notes import adapter_notes, campaign_notes, describe_documents, recall_notes, text_notes
from strata.workflows.options import choose_plan, inherited_sections, open_store
from strata.workflows.selection_options import LocalizeOptions
from strata.workflows.subject import Subject, set_shape


def _open(model: str | Path, audit: Audit | None, options: LocalizeOptions) -> tuple[Source, Shape]:
    """An audit holds for one context, window and number of sinks, so it brings them along."""
    source, given = open_source(model, options.revision), (options.context, options.window, options.sinks)
    if audit is None:
        return source, set_shape(source, *given)
    audited = audit.shape.context, audit.shape.local_window, audit.shape.sink_tokens
    for flag, asked, own in zip(("--context", "--window", "--sinks"), given, audited, strict=True):
        if asked not in (None, own):
            raise StrataError(f"The audit was made with {flag} {own}, not {asked}. Leave out {flag}, or --audit.")
    config, shape = source.config, audit.shape
    if (config.num_hidden_layers, config.kv_heads) != (shape.layers, shape.kv_heads):
        raise StrataError(
            f"The audit was made for another model: it has {shape.layers} layers of {shape.kv_heads} KV heads, and "
            f"{source.location} has {config.num_hidden_layers} of {config.kv_heads}."
        )
    return source, set_shape(source, *audited)


def _give_heads(source: Source, options: LocalizeOptions) -> tuple[Plan, Shape]:
    """The plan file's, or none."""
    config = source.config
    if options.plan is None:
        plan = replace(Plan.of(config), head_modes=config.resolve_modes(None))
    else:
        plan = choose_plan(source, options.plan).with_window(options.window, options.sinks)
    plan.apply(config)
    return plan, set_shape(source, options.context, plan.local_window, plan.sink_tokens)


def _records(campaigns: list[Campaign]) -> dict[str, bytes]:
    """Each audit can serve another budget, and each replication's plan can be applied."""
    files = {}
    for number, campaign in enumerate(campaigns):
        folder = f"replications/seed-{campaign.seed}/" if number else ""
        if campaign.audit is not None:
            files[folder + AUDIT_FILE] = json.dumps(campaign.audit.to_dict())
        if number:
            files[f"{folder}plan.json"] = json.dumps(campaign.plan.to_dict(), indent=2)
    return {name: f"{text}\n".encode() for name, text in files.items()}


def localize(model: str | Path, out: str | Path, **options: Any) -> Report:
    """Make some KV heads of `model` local and compress its cache as asked, confirm that, and write it to `out`.

    The keywords are the fields of `LocalizeOptions`; `data` and `calibration_data` may also be datasets or lists.
    A failed verdict is no error: the folder is written, and `report.verdict.passed` is False.

    Raises:
        StrataError: On bad input. Nothing is written then.
    """
    chosen = LocalizeOptions(**options)
    device, dtype = parse_device(chosen.device), parse_dtype(chosen.dtype)
    runner = Runner(open_store(chosen.store), progress=chosen.progress)
    inputs = [model, chosen.data, chosen.calibration_data, chosen.audit, chosen.plan, runner.store.folder]
    destination = Destination(out, chosen.overwrite, inputs)

    # Everything that can be refused without the weights comes before them.
    audit = chosen.audit if chosen.audit is None or isinstance(chosen.audit, Audit) else read_audit(chosen.audit)
    source, shape = _open(model, audit, chosen)
    config, given = source.config, None
    if chosen.chooses_heads:
        (chosen.count if chosen.max_ratio is None else chosen.counts)(shape)
    else:
        given, shape = _give_heads(source, chosen)
    chosen.compressed(Plan.of(config)).apply(config)
    if given and not (given.has_local_heads or config.compression.is_lossy):
        raise StrataError("No head is local and nothing is compressed, so there is nothing to confirm.")
    check_reads_packed(config.layout.lag, shape.context)
    record = given.selection if given else audit
    maker = WindowMaker(source.tokenizer, shape.context, config.vocab_size, record.document_hashes if record else ())
    texts = share_texts(maker, chosen, centers_keys=config.compression.is_packed)
    notices, earlier = gather_credit(source), inherited_sections(source)
    subject = Subject.load(source, shape, device, dtype)
    if audit and set(audit.backbone_sha256).isdisjoint(subject.backbone):
        raise StrataError(
            f"The audit was made for other weights ({audit.weights_sha256[:12]}; this model's are "
            f"{subject.weights[:12]}). Leave out --audit, or run `strata audit` on this model."
        )
    check_plan_weights(
        chosen.plan, given.selection if given else None, subject.weights, tensors_of(subject.converted.model)
    )

    campaigns = [own := run_campaign(0, subject, texts, audit or given, chosen, runner)]
    for number in range(1, chosen.replications + 1):
        runner.say(f"Replication {number} of {chosen.replications}.")
        campaigns.append(run_campaign(number, subject, texts, None, chosen, runner))
    replication = compare_campaigns(campaigns) if chosen.replications else None
    own.plan.apply(config)
    network = subject.converted.model

    read = {
        "confirmation": describe_documents(chosen.text, texts.confirmation),
        "calibration": own.audit.provenance.get("data", {}) if own.audit else {},
        "passed_over": dict(maker.passed_over),
    }
    if config.compression.is_packed:
        read["centers"] = describe_documents(texts.calibration_data, texts.calibration[0].auditing[:CENTER_DOCUMENTS])
    if further := texts.calibration[0].further:
        read["search" if own.frontier else "refinement"] = describe_documents(texts.calibration_data, further)
    report = Report(
        kv=own.kv,
        provenance=provenance(describe_source(source), subject.weights, own.plan, device)
        | {"seed": chosen.seed, "dtype": dtype_name(network.dtype), "data": read},
        perplexity=own.perplexity,
        retrieval=own.retrieval,
        verdict=own.verdict,
        selection=own.plan.selection,
        frontier=own.frontier,
        replication=replication,
        notes=text_notes(chosen.text, maker, texts.counts)
        + recall_notes(own.retrieval)
        + campaign_notes(own.frontier, replication)
        + adapter_notes(config),
        **earlier,
    )
    network.to("cpu", subject.stored_dtype)
    return write_folder(destination, subject.converted, own.plan, report, notices | _records(campaigns))
