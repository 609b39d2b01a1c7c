"""`strata export`: write a Strata model as a stock checkpoint again."""

from dataclasses import asdict, dataclass
from typing import Any

from huggingface_hub import ModelCard, ModelCardData
from transformers import AutoModelForCausalLM

from strata.convert.families import FAMILIES, as_stock
from strata.convert.formats import index_weights
from strata.convert.hosting import unhosted, use_usual_attention
from strata.convert.output import Destination
from strata.convert.parity import Agreement, check_stock_logits, take_probes
from strata.convert.plan import count_modes, describe_counts, write_plan
from strata.convert.precision import check_precision, check_weights
from strata.convert.save import Credit, gather_credit, read_back, write_model, write_tokenizer
from strata.convert.source import Converted, Source, load_converted, open_source
from strata.convert.weights import is_quantized
from strata.display.escaping import plain
from strata.errors_strata import StrataError
from strata.plan_strata import CALIBRATED, Plan
from strata.runtime.device import parse_dtype
from strata.workflows.loading import choose_plan, stored_report
from strata.workflows.option_types import takes
from strata.workflows.options import ExportOptions

EXPORT_VERSION = 1


@dataclass(frozen=True)
class Export:
    model_type: str
    architecture: str
    conversion: Agreement  # of the written weights, with the Strata model's all-global logits
    notes: list[str]  # what was dropped

    def to_dict(self) -> dict[str, Any]:
        return {"format": "strata-export", "version": EXPORT_VERSION, **asdict(self)}


def _stock_of(source: Source, converted: Converted) -> Any:
    """Several families may fit our own decoder, so the one that the folder was made from comes first."""
    model, report = converted.model, stored_report(source)
    if model.stock is not None:
        return unhosted(model)
    if is_quantized(model):
        raise StrataError(
            f"{source.location} has quantized weights on Strata's own decoder. Export the folder that they were "
            "quantized from, and load the result with the same quantization_config."
        )
    origin = report.provenance.get("source", {}).get("model_type") if report else None
    if (stock := as_stock(model, str(origin))) is None:
        raise StrataError(
            f"No stock family ({', '.join(FAMILIES)}) has the architecture of {source.location}, as none has the "
            "release's. Its folder carries its own code, and `head_modes=None` loads it with every head global."
        )
    stock.generation_config = model.generation_config
    return stock


def _notes(source: Source, plan: Plan) -> list[str]:
    also = " and the cache's compression" if plan.is_compressed else ""
    hosted = " --hosted" if source.config.is_hosted else ""
    files = "plan.json and its calibration lie" if plan.code == CALIBRATED else "plan.json lies"
    notes = [
        f"The plan ({describe_counts(count_modes(plan.head_modes))}){also} is dropped: every head keeps what a stock "
        f"one does. {files} beside the weights, and `strata convert{hosted} --plan` applies it again."
    ]
    if source.config.programs:
        notes.append("The graph adapter is dropped, since a stock model has no place for it.")
    return notes


def _card(source: Source, result: Export) -> ModelCard:
    credit = Credit.of(source.config)
    stated = {name: value for name, value in credit.stated().items() if name != "incomplete"}
    if len(credit.license) == 1:
        stated["license"] = credit.license[0]
    data = ModelCardData(library_name="transformers", pipeline_tag="text-generation", **stated)
    name = f"the Strata model {plain(source.name)}" if source.commit else "a local Strata model"
    origin = f"The weights of {name}, with any training that it had."
    parts = [f"---\n{data.to_yaml()}\n---", f"# A stock {result.architecture}", origin, *result.notes]
    return ModelCard("\n\n".join([*parts, "The weights keep their source's licence.\n"]))


@takes(ExportOptions)
def export(options: ExportOptions) -> Export:
    """Write `model` as a stock transformers checkpoint. That drops its plan, which is left beside it as plan.json.

    Raises:
        StrataError: On bad input, or as VerificationError if the logits differ. Nothing is written then.
    """
    dtype, destination = parse_dtype(options.dtype), Destination(options.out, options.overwrite, options.inputs)
    source = open_source(options.model, options.revision, tokenizer=options.tokenizer)
    if not source.is_strata:
        raise StrataError(f"{source.location} is a stock {source.model_type} model already.")
    source.check_savable()
    plan, notices = choose_plan(source, source.config.plan, None), gather_credit(source)
    converted = load_converted(source, dtype)
    probes = take_probes(converted.model)
    stock = _stock_of(source, converted)
    with destination.staged() as folder:
        write_model(stock, folder)
        if plan.code == CALIBRATED:
            index_weights(folder)
        write_tokenizer(converted.tokenizer, folder)
        written = read_back(stock, folder, AutoModelForCausalLM, attn_implementation="eager")
        check_weights(written, written.dtype)
        agreement = check_stock_logits(written, probes)
        if converted.reference is not None:
            # As it is loaded by default. Eager attention rounds its scores, and fused attention does not.
            use_usual_attention(written)
            check_precision(written, converted.reference)
        notes = _notes(source, plan) + converted.notes
        result = Export(written.config.model_type, type(written).__name__, agreement, notes)
        for name, content in notices.items():
            (folder / name).write_bytes(content)
        write_plan(plan, folder)
        _card(source, result).save(folder / "README.md")
    return result
