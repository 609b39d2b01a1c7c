"""Saving a converted model, checked by reading it back, and the credit and licence that go with its weights."""

import re
import warnings
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
import yaml
from huggingface_hub import RepoCard
from transformers import AutoTokenizer, GenerationConfig, PreTrainedTokenizerBase

from strata.configuration_strata import StrataConfig
from strata.convert.parity import Agreement, check_logits
from strata.convert.precision import check_precision, check_weights, finite_logits
from strata.convert.quantized import placed_on
from strata.convert.source import Converted, Source
from strata.convert.tokenizer import write_fast
from strata.convert.weights import is_quantized, keep_unpacked
from strata.corpus.documents import HUB_ID
from strata.corpus.readers import open_text
from strata.errors_strata import StrataError, VerificationError
from strata.modeling_strata import StrataForCausalLM
from strata.plan_strata import Plan
from strata.tokenization_strata import StrataTokenizer

_TOKENIZER_PROBE = "  Strata's 1024 heads:\tStraße, язык, 中文, عربي 🙂\n\n  x = f(3.14)  "


def code_files() -> list[Path]:
    """The modules that travel with a checkpoint."""
    return sorted(Path(__file__).parents[1].glob("*_strata.py"))


def write_model(model: Any, folder: Path) -> None:
    """transformers loads some generation configs that it refuses to save, such as a temperature without sampling."""
    generation_config, model.generation_config = model.generation_config, GenerationConfig()
    # It also cannot undo its reading of weights that were stored quantized.
    options = (
        {"save_original_format": False} if getattr(getattr(model, "hf_quantizer", None), "pre_quantized", False) else {}
    )
    try:
        model.save_pretrained(folder, **options)
    finally:
        model.generation_config = generation_config
    generation_config.to_json_file(folder / "generation_config.json")


def write_tokenizer(tokenizer: PreTrainedTokenizerBase | None, folder: Path) -> None:
    """Beside a config, which has a say in how it is loaded again."""
    if tokenizer is None:
        return
    if tokenizer.pad_token is None:  # batching tools, such as evaluate's perplexity, fail without one
        tokenizer.pad_token = tokenizer.eos_token
    tokenizer.save_pretrained(folder)
    saved = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    if saved(_TOKENIZER_PROBE)["input_ids"] != tokenizer(_TOKENIZER_PROBE)["input_ids"]:
        raise VerificationError("The saved tokenizer gives other ids than the source's; nothing was written.")
    if isinstance(tokenizer, StrataTokenizer):
        write_fast(tokenizer, folder)


def read_back(model: Any, folder: Path, kind: Any, **settings: Any) -> Any:
    """What was saved of `model`. Quantized weights take the place of its own, on the device where those ran."""
    if is_quantized(model):
        settings |= placed_on({"": model.device})
        torch.nn.Module.to(model, "cpu")
    written = kind.from_pretrained(folder, **settings)
    keep_unpacked(written)
    return written


def write_checkpoint(converted: Converted, plan: Plan, folder: Path) -> Agreement:
    """Save config, weights, code, generation config and tokenizer, then hold the saved files against the source."""
    converted.restore()
    converted.model.config.set_plan(plan)
    write_model(converted.model, folder)
    write_tokenizer(converted.tokenizer, folder)
    written = read_back(converted.model, folder, StrataForCausalLM)
    check_weights(written, written.dtype)
    agreement = check_logits(written, converted.probes)
    if converted.reference is not None:
        check_precision(written, converted.reference)
        finite_logits(written, converted.reference.ids, plan=written.config.plan)
    return agreement


NOTICES = ("LICENSE", "LICENSE.txt", "LICENSE.md", "NOTICE", "NOTICE.txt", "USE_POLICY.md")
_LICENCE_ID = re.compile(r"[a-z0-9][a-z0-9.+-]*")  # what the Hub accepts

CREDIT_KEY = "strata_credit"


def _metadata(path: Path | None) -> dict[str, Any]:
    """A card that cannot be read states nothing. The new card then says that the licence is not known."""
    if path is None:
        return {}
    try:
        with open_text(path) as file:
            text = "\n".join(line.rstrip() for line in file)
        return RepoCard(text).data.to_dict() if text.lstrip().startswith("---") else {}
    except (StrataError, yaml.YAMLError, ValueError, TypeError):
        return {}


def _strings(value: Any, pattern: re.Pattern[str] | str, lower: bool = False) -> list[str]:
    items = [item.strip() for item in (value if isinstance(value, list) else [value]) if isinstance(item, str)]
    return [item for item in (map(str.lower, items) if lower else items) if re.fullmatch(pattern, item)]


@dataclass(frozen=True)
class Credit:
    """Named as in a card's metadata. It is kept in the config, so that it outlasts `save_pretrained`."""

    base_model: str | None = None
    license: list[str] = field(default_factory=list)
    license_name: str | None = None
    license_link: str | None = None
    language: list[str] = field(default_factory=list)
    incomplete: bool = False  # it was read offline, from a cache that may lack the source's card or licence files

    @classmethod
    def parse(cls, stated: Any) -> "Credit":
        """Only values of the forms that the Hub accepts are kept."""

        def first(key: str, pattern: re.Pattern[str] | str, lower: bool = False) -> str | None:
            return next(iter(_strings(stated.get(key), pattern, lower)), None)

        stated = stated if isinstance(stated, dict) else {}
        return cls(
            base_model=first("base_model", HUB_ID),
            license=_strings(stated.get("license"), _LICENCE_ID, lower=True),
            license_name=first("license_name", _LICENCE_ID, lower=True),
            license_link=first("license_link", rf"https?://\S+|{'|'.join(NOTICES)}"),
            language=_strings(stated.get("language"), "[a-z]{2,3}|multilingual|code", lower=True),
            incomplete=stated.get("incomplete") is True,
        )

    @classmethod
    def of(cls, config: StrataConfig) -> "Credit":
        return cls.parse(getattr(config, CREDIT_KEY, None))

    def stated(self) -> dict[str, Any]:
        return {key: value for key, value in asdict(self).items() if value}

    def apply(self, config: StrataConfig) -> None:
        setattr(config, CREDIT_KEY, self.stated())


def gather_credit(source: Source) -> dict[str, bytes]:
    """Put the source's credit in its config, and return the licence files that must travel with its weights.

    It may need the Hub, so call it before the work.
    """
    found, unknown = source.find_files(["README.md", *NOTICES])
    if unknown:
        warnings.warn(
            f"HF_HUB_OFFLINE is set, and the cache cannot tell whether {source.location} has {', '.join(unknown)}. "
            "The new card says that its licence may be incomplete. To avoid that, run the command without it.",
            stacklevel=2,
        )
    card = Credit.parse(_metadata(found.pop("README.md", None))).stated() | {"incomplete": bool(unknown)}
    base = {"base_model": source.location if source.commit else None}
    # A Strata source has passed its base model's weights on, so that one keeps the credit.
    stated = base | card | Credit.of(source.config).stated() if source.is_strata else card | base
    Credit.parse(stated).apply(source.config)
    return {name: path.read_bytes() for name, path in found.items()}
