"""Writing a converted model, and reading it back to check it."""

from pathlib import Path

from transformers import AutoTokenizer, GenerationConfig

from strata.convert.equivalence import Agreement, check_logits
from strata.convert.fast_tokenizer import write_fast
from strata.convert.source import Converted
from strata.errors_strata import VerificationError
from strata.modeling_strata import StrataForCausalLM
from strata.tokenization_strata import StrataTokenizer

_TOKENIZER_PROBE = "  Strata's 1024 heads:\tStraße, язык, 中文, عربي 🙂\n\n  x = f(3.14)  "


def code_files() -> list[Path]:
    """The modules that travel with a checkpoint."""
    return sorted(Path(__file__).parents[1].glob("*_strata.py"))


def write_checkpoint(converted: Converted, folder: Path) -> Agreement:
    """Save config, weights, code, generation config and tokenizer, then hold the saved files against the source."""
    model, tokenizer = converted.model, converted.tokenizer
    # transformers loads some generation configs that it refuses to save, such as a temperature without sampling.
    generation_config, model.generation_config = model.generation_config, GenerationConfig()
    try:
        model.save_pretrained(folder)
    finally:
        model.generation_config = generation_config
    generation_config.to_json_file(folder / "generation_config.json")
    if tokenizer is not None:
        if tokenizer.pad_token is None:  # batching tools, such as evaluate's perplexity, fail without one
            tokenizer.pad_token = tokenizer.eos_token
        tokenizer.save_pretrained(folder)
        saved = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        if saved(_TOKENIZER_PROBE)["input_ids"] != tokenizer(_TOKENIZER_PROBE)["input_ids"]:
            raise VerificationError("The saved tokenizer gives other ids than the source's; nothing was written.")
        if isinstance(tokenizer, StrataTokenizer):
            write_fast(tokenizer, folder)
    return check_logits(StrataForCausalLM.from_pretrained(folder), converted.source_logits)
