"""Every option of every command, declared once: first those that commands share, and then each command's own.

The flags, their help, the Python keywords and the checks all come from here. `option_types.py` says how.
"""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from strata import defaults
from strata.defaults import MIN_DOCUMENTS
from strata.errors_strata import StrataError
from strata.workflows.option_types import Choice, Count, Group, Number, Option, Options, check_product, flag_of

if TYPE_CHECKING:
    import torch
    from transformers import PreTrainedModel, PreTrainedTokenizerBase

    from strata.corpus import DocumentSource
    from strata.selection.headquotient.audit import Audit

MAX_TOKENS = 2**24  # of one row
MAX_DOCUMENTS = 1_000_000
MAX_CASES = 100_000
MAX_PROBES = 10_000
MAX_HEADS = 1024  # of one layer, or of a pool, whose pairs all count
MAX_BATCH = 4096
MAX_ATOMS = 1_000_000
MAX_STEPS = 10_000_000  # of work that several counts multiply to

DOCUMENTS = 32
AUDIT_DOCUMENTS = 8
EXACT_DOCUMENTS = 2
SEARCH_DOCUMENTS = 16
RECALL_PROBES = 8
# A neuron reads one position, so many short documents tell more about it than a few long ones.
NEURON_CONTEXT = 256

_SEEDS = Count(0, 2**63 - 1)
_BITS = Choice(2, 3, 4, 5, 6, 8)
# By vLLM's names, and torch's.
_CACHE_DTYPES = {"fp8": "float8_e4m3fn", "fp8_e4m3": "float8_e4m3fn", "fp8_e5m2": "float8_e5m2"}
_FRACTION = Number(at_least=0, at_most=1, example="0.25 for a quarter")
_SHARE = Number(above=0, at_most=1)
_THRESHOLD = Number(at_least=0, below=1, example="1e-6")
_ENOUGH_DOCUMENTS = Count(MIN_DOCUMENTS, MAX_DOCUMENTS)
_TIMES = Number(above=0, at_most=1e6, example="8")
_RATIO = Number(at_least=1, below=math.inf, example="1.03 for 3%")
_MARGIN = "The perplexity interval must end below this."
_UNTIL_DECIDED = "as many as decide"
_BUILT_IN = "Python's own docs"

Location = str | Path
OutFolder = Annotated[Location, Option("The folder to write.", value="DIR")]
Progress = Annotated[bool, Option("Show progress on stderr, as the commands do.", flag=False)]
Overwrite = Annotated[bool, Option("Replace the output if it exists.")]
Revision = Annotated[str | None, Option("The branch, tag or commit of a Hub model.", group=Group.RUNNING)]
Dtype = Annotated[
    "str | torch.dtype | None",
    Option("float32, bfloat16 or float16.", group=Group.RUNNING, shown="auto, which is the source's"),
]
Tokenizer = Annotated[
    "PreTrainedTokenizerBase | None", Option("The model's tokenizer.", shown="the one stored with it", flag=False)
]
KeyMap = Annotated[
    Location | None, Option("A JSON file that places tensors with unknown names.", group=Group.RELEASE, reads="FILE")
]
Sinks = Annotated[
    int | None,
    Option("First tokens that a local head also keeps.", Count(0, MAX_TOKENS), shown="4, or the chats' system prompt"),
]
FolderMargin = Annotated[float | None, Option(_MARGIN, _RATIO, shown=f"the folder's, or {defaults.DEFAULT_MARGIN}")]
FolderContext = Annotated[
    int | None,
    Option("Tokens read from each document.", Count(2, MAX_TOKENS), shown="the folder's, or the model's up to 8192"),
]
RecallProbes = Annotated[
    int, Option("Planted contexts, to find the heads that recall.", Count(1, MAX_PROBES), Group.CALIBRATION)
]


@dataclass(frozen=True, eq=False)
class ModelOptions(Options):
    model: Annotated["Location | PreTrainedModel", Option("A model folder or a Hub id.", reads="MODEL")]
    _: KW_ONLY
    revision: Revision = None


@dataclass(frozen=True, kw_only=True, eq=False)
class OpeningOptions(Options):
    """How a model is opened. In Python it may also be one in memory, which is left as it was."""

    hosted: Annotated[
        bool, Option("Run the source's own layers, even where Strata's decoder could.", group=Group.RUNNING)
    ] = False
    tokenizer: Tokenizer = None


@dataclass(frozen=True, kw_only=True, eq=False)
class WindowOptions(Options):
    window: Annotated[
        int | None, Option("Tokens that a local head sees.", Count(1, MAX_TOKENS), shown="context / 8")
    ] = None
    sinks: Sinks = None


@dataclass(frozen=True, kw_only=True, eq=False)
class PatternOptions(Options):
    """For a command with a `--plan`, and no budget of its own."""

    fraction: Annotated[
        float | None, Option("With DuoAttention's scores as --plan, the share of KV heads to make local.", _FRACTION)
    ] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.fraction is not None and getattr(self, "plan", None) is None:
            raise StrataError("--fraction applies only with DuoAttention's scores as --plan. See `strata localize`.")


@dataclass(frozen=True, kw_only=True, eq=False)
class CompressionOptions(Options):
    """None keeps what the model or the plan file has."""

    key_bits: Annotated[
        int | None, Option("Bits to store keys in.", _BITS, Group.COMPRESSION, "8, with --value-bits")
    ] = None
    value_bits: Annotated[int | None, Option("Bits to store values in.", _BITS, Group.COMPRESSION, "as --key-bits")] = (
        None
    )
    exact_window: Annotated[
        int | None,
        Option("Latest tokens that stay exact.", Count(1, MAX_TOKENS), Group.COMPRESSION, "128, or a shorter --window"),
    ] = None
    sparse_v_threshold: Annotated[
        float | None,
        Option("Skip values below this share of the largest weight.", _THRESHOLD, Group.COMPRESSION, "off"),
    ] = None
    cache_dtype: Annotated[
        str | None,
        Option("In place of bits, a serving engine's FP8 cache.", Choice(*_CACHE_DTYPES), Group.COMPRESSION, "off"),
    ] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.cache_dtype is not None and (self.key_bits, self.value_bits, self.exact_window) != (None, None, None):
            raise StrataError(
                "--cache-dtype stores every token in FP8, so leave out --key-bits, --value-bits and --exact-window."
            )

    @property
    def compression(self) -> dict[str, Any]:
        """Those that were given, as the config has them."""
        given = {field.name: getattr(self, field.name) for field in fields(CompressionOptions)}
        given["cache_dtype"] = self.cache_dtype and _CACHE_DTYPES[self.cache_dtype]
        return {name: value for name, value in given.items() if value is not None}


@dataclass(frozen=True, kw_only=True, eq=False)
class RunOptions(OpeningOptions, ModelOptions):
    """What every job that runs a model takes."""

    overwrite: Overwrite = False
    device: Annotated[
        "str | torch.device | None",
        Option("A torch device.", group=Group.RUNNING, shown="auto: a GPU, or as many as the model needs"),
    ] = None
    dtype: Dtype = None
    seed: Annotated[int, Option("Seeds everything that is drawn at random.", _SEEDS, Group.RUNNING)] = 0
    progress: Progress = False


@dataclass(frozen=True, kw_only=True, eq=False)
class DataOptions(Options):
    """A text, and how to read it."""

    data: Annotated[
        "DocumentSource", Option("Text or chats: a file, a folder or a Hub id.", shown=_BUILT_IN, reads="SRC")
    ] = None
    text_column: Annotated[
        str | None, Option("The column with the text or the chats.", group=Group.TEXT, shown="found")
    ] = None
    sample_by: Annotated[
        str | None,
        Option(
            "A text file's documents: line, paragraph or document.",
            group=Group.TEXT,
            shown="line; in a folder, document",
            value="UNIT",
        ),
    ] = None
    split: Annotated[str | None, Option("The split of a dataset.", group=Group.TEXT)] = None
    data_config: Annotated[str | None, Option("The config of a Hub dataset.", group=Group.TEXT)] = None
    data_revision: Annotated[str | None, Option("The branch, tag or commit of a Hub dataset.", group=Group.TEXT)] = None
    streaming: Annotated[bool, Option("Download a Hub dataset only as far as it is read.", group=Group.TEXT)] = False
    join: Annotated[bool, Option("Join short chats or texts until they reach the context.", group=Group.TEXT)] = False
    template_kwargs: Annotated[
        str | Mapping[str, Any] | None,
        Option('Variables of the chat template, as in {"enable_thinking": false}.', group=Group.TEXT, value="JSON"),
    ] = None


@dataclass(frozen=True, kw_only=True, eq=False)
class TextOptions(DataOptions, RunOptions):
    """What every job that runs a model on a user's text takes."""

    context: Annotated[
        int | None, Option("Tokens read from each document.", Count(2, MAX_TOKENS), shown="the model's, at most 8192")
    ] = None
    language_column: Annotated[
        str | None, Option("The column to group results by.", group=Group.TEXT, shown="lang or language")
    ] = None
    store: Annotated[
        str | os.PathLike[str] | bool,  # False keeps nothing
        Option("Where scores are kept for reuse.", group=Group.RUNNING, shown="~/.cache/strata", value="DIR"),
    ] = True


@dataclass(frozen=True, kw_only=True, eq=False)
class VerdictOptions(TextOptions):
    """What `localize`, `confirm` and `graph train` share."""

    documents: Annotated[int, Option("Documents to confirm on.", _ENOUGH_DOCUMENTS)] = DOCUMENTS
    margin: Annotated[float | None, Option(_MARGIN, _RATIO, shown=str(defaults.DEFAULT_MARGIN))] = None

    @property
    def verdict_margin(self) -> float:
        return self.margin or defaults.DEFAULT_MARGIN

    @property
    def verdict_documents(self) -> int:
        return self.documents or DOCUMENTS


@dataclass(frozen=True, kw_only=True, eq=False)
class SemanticOptions(VerdictOptions):
    semantic_examples: Annotated[
        int | None,
        Option("Cases to confirm a graph adapter on.", Count(1, MAX_CASES), Group.CHECKS, str(defaults.DEFAULT_CASES)),
    ] = None

    @property
    def cases(self) -> int:
        return self.semantic_examples or defaults.DEFAULT_CASES


@dataclass(frozen=True, kw_only=True, eq=False)
class TaskOptions(TextOptions):
    tasks: Annotated[
        "DocumentSource",
        Option(
            "Prompts: `messages`, `prompt`, or `context` with `question`. An `answer` is optional.",
            shown="built-in ones, in --data",
            reads="FILE",
        ),
    ] = None
    questions: Annotated[
        int | None,
        Option(
            "The most questions to ask. 0 leaves that check out.", Count(0, MAX_CASES), Group.CHECKS, _UNTIL_DECIDED
        ),
    ] = None
    contexts: Annotated[
        int | None,
        Option(
            "The most contexts to plant, for all checks but perplexity.",
            _ENOUGH_DOCUMENTS,
            Group.CHECKS,
            "32, or 200,000 tokens if that is more",
        ),
    ] = None
    replies: Annotated[
        bool, Option("Force the reference's replies through the plan.", group=Group.CHECKS, shown="yes")
    ] = True
    generation: Annotated[bool, Option("Compare a few long, free replies.", group=Group.CHECKS, shown="yes")] = True
    fp8: Annotated[bool, Option("Measure an FP8 cache too, for scale.", group=Group.CHECKS, shown="yes")] = True
    reply_tokens: Annotated[
        int, Option("Tokens that a reply to --tasks may have beyond its answer's.", Count(0, 65_536), Group.CHECKS)
    ] = defaults.REPLY_TOKENS
    thinking_tokens: Annotated[
        int, Option("Tokens that a model may think for, before that reply.", Count(0, 65_536), Group.CHECKS)
    ] = defaults.THINKING_TOKENS

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.questions and self.questions < defaults.MIN_QUESTIONS:
            raise StrataError(
                f"--questions must be at least {defaults.MIN_QUESTIONS} for a verdict; got {self.questions}."
            )
        if self.questions == 0 and self.tasks is not None:
            raise StrataError("--tasks and --questions 0 contradict each other. Pass one of them.")


@dataclass(frozen=True, kw_only=True, eq=False)
class ConstraintOptions(Options):
    """What any plan may be asked for."""

    graph_heads: Annotated[
        int,
        Option("Local heads of the final layer to reserve for `strata graph train`.", Count(0, MAX_HEADS), Group.HEADS),
    ] = 0
    force_global: Annotated[
        str | Sequence[str | Sequence[int]] | None,
        Option("Heads that stay global, as LAYER.HEAD: 5.1,6.9,0.*", group=Group.HEADS, value="HEADS"),
    ] = None
    force_local: Annotated[
        str | Sequence[str | Sequence[int]] | None,
        Option("Heads that become local, in the same form.", group=Group.HEADS, value="HEADS"),
    ] = None
    ranks: Annotated[
        int, Option("Balance the cache over so many tensor-parallel ranks.", Count(1, MAX_HEADS), Group.HEADS)
    ] = 1


@dataclass(frozen=True, kw_only=True, eq=False)
class BudgetOptions(ConstraintOptions):
    """What `select` and `localize` ask of a plan."""

    fraction: Annotated[
        float | None, Option("The share of KV heads to make local.", _FRACTION, shown=str(defaults.DEFAULT_FRACTION))
    ] = None
    kv_saved: Annotated[
        float | None,
        Option(
            "In place of --fraction, the share of KV bytes to free at the full context.",
            Number(above=0, below=1, example="0.5 for half of the bytes"),
            Group.HEADS,
        ),
    ] = None
    min_recall: Annotated[
        float | None,
        Option(
            "The estimated share of recall to keep. 0 ignores recall.",
            Number(at_least=0, at_most=1, example="0.97"),
            Group.HEADS,
            f"{defaults.DEFAULT_MIN_RECALL}, or near the best there is",
        ),
    ] = None
    pool: Annotated[int, Option("Undecided heads that the solver may change.", Count(2, MAX_HEADS), Group.HEADS)] = (
        defaults.DEFAULT_POOL
    )
    time_limit: Annotated[float, Option("Seconds for the solver.", Number(at_least=0), Group.HEADS)] = (
        defaults.DEFAULT_TIME_LIMIT
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        budgets = [name for name in ("fraction", "kv_saved", "max_ratio") if getattr(self, name, None) is not None]
        if len(budgets) > 1:
            raise StrataError(f"{' and '.join(map(flag_of, budgets))} each set the budget. Pass one of them.")


@dataclass(frozen=True, eq=False)
class CompressOptions(TaskOptions, VerdictOptions, ConstraintOptions):
    """What `localize` and `shrink` share."""

    out: OutFolder
    _: KW_ONLY
    calibration_data: Annotated[
        "DocumentSource",
        Option("Text to choose the heads on.", None, Group.CALIBRATION, "other documents of --data", reads="SRC"),
    ] = None
    calibration_documents: Annotated[
        int, Option("Documents to choose the heads on.", Count(1, MAX_DOCUMENTS), Group.CALIBRATION)
    ] = AUDIT_DOCUMENTS
    calibration_split: Annotated[
        str | None, Option("The dataset split to choose the heads on.", group=Group.CALIBRATION)
    ] = None
    calibration_config: Annotated[
        str | None, Option("The Hub config to choose the heads on.", group=Group.CALIBRATION)
    ] = None
    calibration_tasks: Annotated[
        "DocumentSource",
        Option("Prompts to choose the heads on.", None, Group.CALIBRATION, "a third of --tasks", reads="FILE"),
    ] = None
    recall_probes: RecallProbes = RECALL_PROBES
    calibration_questions: Annotated[
        int,
        Option(
            "The most of --tasks to choose heads on. With 0, only text and recall count.",
            Count(0, MAX_CASES),
            Group.CALIBRATION,
        ),
    ] = defaults.CALIBRATION_QUESTIONS


@dataclass(frozen=True, kw_only=True, eq=False)
class LocalizeOptions(CompressionOptions, WindowOptions, CompressOptions, BudgetOptions):
    max_ratio: Annotated[
        float | None,
        Option(
            "In place of --fraction, search for the most heads that keep recall, answers and this perplexity ratio.",
            Number(above=1, below=math.inf, example="1.01 for 1%"),
            Group.HEADS,
        ),
    ] = None
    audit: Annotated[
        "Audit | Location | None",
        Option("An audit of this model, in place of a new one.", group=Group.HEADS, reads="FILE"),
    ] = None
    plan: Annotated[
        Location | None, Option("Take the heads from this plan file, with no audit.", group=Group.HEADS, reads="FILE")
    ] = None
    engine: Annotated[
        str,
        Option(
            "What will serve it. vllm refuses at once what it could not.", Choice("transformers", "vllm"), Group.HEADS
        ),
    ] = "transformers"
    calibrated_code: Annotated[
        bool,
        Option("Calibrate anew, even if the --plan has a calibration.", group=Group.COMPRESSION),
    ] = False
    search_documents: Annotated[
        int | None,
        Option(
            "Further documents for the search of --max-ratio.",
            _ENOUGH_DOCUMENTS,
            Group.CALIBRATION,
            str(SEARCH_DOCUMENTS),
        ),
    ] = None
    refine_documents: Annotated[
        int | None,
        Option(
            "Refine the plan on N further documents. Use it when over half of the heads are local.",
            _ENOUGH_DOCUMENTS,
            Group.CALIBRATION,
        ),
    ] = None
    selection_rounds: Annotated[
        int | None,
        Option(
            "Price the heads N times on questions and recall, around the plan as it grows. 0 takes the audit as it is.",
            Count(0, 100),
            Group.CALIBRATION,
            f"{defaults.ROUNDS} above {defaults.ROUNDS_ABOVE} local or in a search; else 1 with enough --tasks, or 0",
        ),
    ] = None
    replications: Annotated[
        int, Option("Repeat the selection N times with other seeds and text.", Count(0, 100), Group.CALIBRATION)
    ] = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        campaigns, each = self.replications + 1, self.calibration_documents + self.further_documents
        check_product("The calibration documents of all --replications", MAX_DOCUMENTS, campaigns, each)
        if self.max_ratio is None and self.search_documents is not None:
            raise StrataError("--search-documents applies only with --max-ratio.")
        if self.max_ratio is not None and self.refine_documents is not None:
            raise StrataError(
                "--refine-documents needs a plan of one size: pass --fraction or --kv-saved, not --max-ratio."
            )
        if self.selection_rounds and not self.allows_rounds:
            raise StrataError("--selection-rounds does not go with --min-recall, --plan or --fraction 0.")
        if self.max_ratio is not None and self.margin is not None:
            raise StrataError("--max-ratio is also the confirmation's margin, so leave out --margin.")
        if self.sparse_v_threshold and self.engine == "vllm":
            raise StrataError(
                "vLLM cannot reproduce --sparse-v-threshold. Leave it out, or leave out --engine vllm and serve "
                "the folder with `strata serve --engine transformers`."
            )
        if not self.chooses_heads:
            self._refuse_choosing()

    @property
    def chooses_heads(self) -> bool:
        """With a plan file, or with no head to be local, there is no audit."""
        return self.plan is None and (self.fraction != 0 or not (self.compression or self.calibrated_code))

    @property
    def allows_rounds(self) -> bool:
        """They replace the audit's parts in recall, of which --min-recall speaks."""
        return self.chooses_heads and self.min_recall is None

    def _refuse_choosing(self) -> None:
        names = ["kv_saved", "max_ratio", "refine_documents", "audit", "force_global", "force_local", "min_recall"]
        given = [name for name in names if getattr(self, name) is not None]
        given += [name for name in ("replications", "graph_heads") if getattr(self, name)]
        if self.ranks > 1:
            given.append("ranks")
        if given:
            cause = "--fraction 0" if self.plan is None else "--plan"
            raise StrataError(f"{cause} settles which heads are local, so leave out {flag_of(given[0])}.")

    @property
    def verdict_margin(self) -> float:
        return self.max_ratio or super().verdict_margin

    @property
    def further_documents(self) -> int:
        """What a search or a refinement reads in each campaign, beyond the audit's documents."""
        return (self.refine_documents or 0) if self.max_ratio is None else self.search_documents or SEARCH_DOCUMENTS


@dataclass(frozen=True, kw_only=True, eq=False)
class ShrinkOptions(CompressOptions):
    times: Annotated[
        float | None,
        Option("Times smaller than the source's cache in 16 bits.", _TIMES, shown="the smallest that passes"),
    ] = None
    margin: Annotated[float | None, Option(_MARGIN, _RATIO, shown=str(defaults.SHRINK_MARGIN))] = None
    documents: Annotated[
        int | None,
        Option("Documents to confirm on.", _ENOUGH_DOCUMENTS, shown=f"{DOCUMENTS}; fewer long ones for perplexity"),
    ] = None  # type: ignore[assignment]
    context: Annotated[
        int | None,
        Option("Tokens to make the plan for.", Count(2, MAX_TOKENS), shown="what your text reaches; else at most 8192"),
    ] = None
    engine: Annotated[
        str,
        Option(
            "What will serve it. vllm refuses at once what it could not.", Choice("transformers", "vllm"), Group.HEADS
        ),
    ] = "transformers"
    sinks: Sinks = None
    memory: Annotated[
        float,
        Option("GB in which the report counts the sequences that fit.", Number(above=0, at_most=1e6), Group.RUNNING),
    ] = 24.0

    @property
    def verdict_margin(self) -> float:
        return self.margin or defaults.SHRINK_MARGIN


@dataclass(frozen=True, eq=False)
class AuditOptions(WindowOptions, TextOptions):
    out: Annotated[Location | None, Option("The audit file to write.", value="FILE")] = None
    _: KW_ONLY
    documents: Annotated[int, Option("Documents to audit on.", Count(1, MAX_DOCUMENTS))] = AUDIT_DOCUMENTS
    recall_probes: RecallProbes = RECALL_PROBES
    exact: Annotated[bool, Option("Also ablate heads, pairs and triples. Far slower.", group=Group.ABLATION)] = False
    exact_documents: Annotated[
        int | None,
        Option("Ablate on the first N documents.", Count(1, MAX_DOCUMENTS), Group.ABLATION, str(EXACT_DOCUMENTS)),
    ] = None
    pool: Annotated[
        int | None,
        Option(
            "Heads of which every pair is ablated.", Count(2, MAX_HEADS), Group.ABLATION, str(defaults.RELEASE_POOL)
        ),
    ] = None
    pool_around: Annotated[
        float | None,
        Option(
            "Center the pool on the heads that this --fraction would decide.", _FRACTION, Group.ABLATION, "the cheapest"
        ),
    ] = None
    triples: Annotated[
        int | None,
        Option("Triples drawn from the pool.", Count(0, 100_000), Group.ABLATION, str(defaults.RELEASE_TRIPLES)),
    ] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.exact and {self.exact_documents, self.pool, self.pool_around, self.triples} != {None}:
            raise StrataError("--exact-documents, --pool, --pool-around and --triples apply only with --exact.")
        if (self.exact_documents or 0) > self.documents:
            raise StrataError(f"--exact-documents {self.exact_documents} is more than --documents {self.documents}.")
        sets = math.comb(self.pool or defaults.RELEASE_POOL, 2) + (self.triples or 0)
        check_product("The --pool's pairs and --triples, times --exact-documents,", MAX_STEPS, sets, self.ablated)

    @property
    def ablated(self) -> int:
        return self.exact_documents or EXACT_DOCUMENTS


@dataclass(frozen=True, eq=False)
class SelectOptions(BudgetOptions):
    audit: Annotated["Audit | Location", Option("An audit file, or a folder of `strata localize`.", reads="AUDIT")]
    out: Annotated[Location | None, Option("The plan file to write.", value="FILE")] = None
    _: KW_ONLY
    times: Annotated[
        float | None, Option("From a folder of `strata shrink`, a plan so many times smaller than 16 bits.", _TIMES)
    ] = None
    exact: Annotated[bool, Option("Use the audit's ablations, if it has any.", group=Group.HEADS, shown="yes")] = True
    seed: Annotated[int | None, Option("Orders heads that tie.", _SEEDS, Group.HEADS, "the audit's")] = None
    overwrite: Overwrite = False

    def __post_init__(self) -> None:
        super().__post_init__()
        of_budget = [field for field in fields(BudgetOptions) if field not in fields(ConstraintOptions)]
        given = [field.name for field in of_budget if getattr(self, field.name) != field.default]
        if self.times is not None and given:
            raise StrataError(f"--times chooses by the prices of `strata shrink`, so leave out {flag_of(given[0])}.")


@dataclass(frozen=True, kw_only=True, eq=False)
class ImportOptions(WindowOptions):
    """What `convert` and its dry run share."""

    plan: Annotated[
        Location | None,
        Option("A plan file that gives each head's mode.", shown="the model's own, or all global", reads="FILE"),
    ] = None
    checkpoint: Annotated[
        str | None, Option("q25, dense, replication-1, replication-2, or a path in it.", None, Group.RELEASE, "q25")
    ] = None
    key_map: KeyMap = None
    revision: Revision = None


@dataclass(frozen=True, eq=False)
class PreviewOptions(ImportOptions):
    release: Annotated[Location, Option("The release: a folder or a Hub id.", reads="RELEASE")]


@dataclass(frozen=True, eq=False)
class ConvertOptions(DataOptions, PatternOptions, OpeningOptions, CompressionOptions, ImportOptions):
    model: Annotated[
        "Location | PreTrainedModel", Option("A model or the release: a folder or a Hub id.", reads="MODEL")
    ]
    out: OutFolder
    _: KW_ONLY
    context: Annotated[
        int | None,
        Option(
            "The length for MoA's spans and the KV figures.", Count(2, MAX_TOKENS), shown="the model's, at most 8192"
        ),
    ] = None
    data: Annotated[
        "DocumentSource",
        Option("Text that calibrates new bits.", group=Group.COMPRESSION, shown=_BUILT_IN, reads="SRC"),
    ] = None
    progress: Progress = False
    report: Annotated[
        Location | None, Option("Results of `confirm` on these weights and this plan, for the card.", reads="DIR")
    ] = None
    compare: Annotated[
        bool | None, Option("Compare the export with the dense checkpoint.", None, Group.RELEASE, "if that is at hand")
    ] = None
    dtype: Dtype = None
    overwrite: Overwrite = False


@dataclass(frozen=True, eq=False)
class ExportOptions(ModelOptions):
    out: OutFolder
    _: KW_ONLY
    tokenizer: Tokenizer = None
    dtype: Dtype = None
    overwrite: Overwrite = False


@dataclass(frozen=True, eq=False)
class VerifyOptions(ModelOptions):
    model: Annotated[Location, Option("A checkpoint or the release: a folder or a Hub id.", reads="MODEL")]
    _: KW_ONLY
    key_map: KeyMap = None


@dataclass(frozen=True, eq=False)
class ServeOptions(ModelOptions):
    model: Annotated[Location, Option("A Strata model: a folder or a Hub id.", reads="MODEL")]
    _: KW_ONLY
    engine: Annotated[
        str,
        Option("What serves it.", Choice("auto", "vllm", "transformers"), shown="auto: vLLM if it can serve it"),
    ] = "auto"
    host: Annotated[str, Option("The address to listen on.", value="HOST")] = "127.0.0.1"
    port: Annotated[int, Option("The port to listen on.", Count(1, 65_535))] = 8000


@dataclass(frozen=True, eq=False)
class PushOptions(Options):
    folder: Annotated[Location, Option("The checkpoint's folder.", reads="FOLDER")]
    repo: Annotated[str, Option("The Hub id, such as owner/name.", value="REPO")]
    _: KW_ONLY
    public: Annotated[bool, Option("Create it as public instead of private, and refuse a private one.")] = False
    private: Annotated[bool, Option("Refuse a repository that exists and is public.")] = False
    revision: Annotated[str | None, Option("The branch, created if need be.", shown="main")] = None
    message: Annotated[str | None, Option("The commit's message.", value="TEXT")] = None
    rehash: Annotated[bool, Option("Accept edited files and upload added ones, if all else verifies.")] = False


@dataclass(frozen=True, eq=False)
class ConfirmOptions(PatternOptions, CompressionOptions, TaskOptions, SemanticOptions):
    """Also those of the `eval` commands."""

    out: Annotated[Location | None, Option("A folder for report.json, summary.md and the plots.", value="DIR")] = None
    _: KW_ONLY
    documents: int = 470
    margin: FolderMargin = None
    context: FolderContext = None
    plan: Annotated[Location | None, Option("A plan file to confirm.", shown="the model's own", reads="FILE")] = None
    retrieval_documents: Annotated[
        int | None,
        Option(
            "The most contexts to check recall in.", _ENOUGH_DOCUMENTS, Group.CHECKS, "--contexts; none with --release"
        ),
    ] = None
    kl_documents: Annotated[
        int, Option("Take the KL on the first N documents.", Count(0, MAX_DOCUMENTS), Group.CHECKS)
    ] = defaults.KL_DOCUMENTS
    skip_selection_documents: Annotated[
        bool, Option("Skip the documents that chose the plan, instead of refusing them.", group=Group.TEXT)
    ] = False
    reference: Annotated[
        "Location | PreTrainedModel | None",
        Option("A causal model with the same tokenizer.", None, Group.REFERENCE, "MODEL, all global", reads="MODEL"),
    ] = None
    reference_revision: Annotated[
        str | None, Option("The branch, tag or commit of a Hub reference or release.", group=Group.REFERENCE)
    ] = None
    trust_remote_code: Annotated[bool, Option("Run the code that comes with the reference.", group=Group.REFERENCE)] = (
        False
    )
    release: Annotated[
        Location | None,
        Option(
            "Score its windows, against its dense checkpoint: a folder or a Hub id.", None, Group.RELEASE, reads="DIR"
        ),
    ] = None
    key_map: KeyMap = None
    max_perplexity: Annotated[
        float | None,
        Option(
            "The dense checkpoint must stay below this.", Number(above=1, below=math.inf), Group.RELEASE, "worked out"
        ),
    ] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.release is None and (self.key_map, self.max_perplexity) != (None, None):
            raise StrataError("--key-map and --max-perplexity apply only with --release.")
        if self.release is not None and (self.data is not None or self.reference is not None):
            raise StrataError("--release brings its own windows and reference, so leave out --data and --reference.")


@dataclass(frozen=True, kw_only=True, eq=False)
class EvalTasksOptions(ConfirmOptions):
    documents: Annotated[int, Option("Documents to plant the built-in tasks in.", _ENOUGH_DOCUMENTS)] = 32
    questions: Annotated[
        int | None,
        Option("The most questions to ask.", Count(defaults.MIN_QUESTIONS, MAX_CASES), shown=_UNTIL_DECIDED),
    ] = None


@dataclass(frozen=True, kw_only=True, eq=False)
class SweepOptions(ConfirmOptions):
    documents: int = MIN_DOCUMENTS
    tau: Annotated[
        float | Sequence[float] | None,
        Option("A threshold to try beside 0.", _THRESHOLD, shown="1e-8 to 1e-1", repeats=True),
    ] = None
    batch: Annotated[int, Option("Rows to time decoding with.", Count(1, MAX_BATCH))] = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.sparse_v_threshold, self.release, self.semantic_examples) != (None, None, None):
            raise StrataError("A sweep takes no sparse_v_threshold, release or semantic_examples. Its own are --tau.")


@dataclass(frozen=True, eq=False)
class GraphOptions(TaskOptions, SemanticOptions):
    out: OutFolder
    _: KW_ONLY
    data: Annotated["DocumentSource", Option("Text or a CoNLL-U file to train on.", shown=_BUILT_IN, reads="SRC")] = (
        None
    )
    margin: FolderMargin = None
    context: FolderContext = None
    confirmation_data: Annotated[
        "DocumentSource", Option("Text or a CoNLL-U file to confirm on.", shown="another part of --data", reads="SRC")
    ] = None
    confirmation_split: Annotated[str | None, Option("The dataset split to confirm on.", group=Group.TEXT)] = None
    graph_heads: Annotated[
        int | None,
        Option("KV heads of the final layer.", Count(1, MAX_HEADS), shown="those reserved, or enough for 9 programs"),
    ] = None
    programs: Annotated[
        str | Sequence[Sequence[str]] | None,
        Option("Paths of roles, as in ARG0,ARG1,ARG1/ARG0.", shown="the commonest", value="PATHS"),
    ] = None
    training_examples: Annotated[int, Option("Cases to train on.", Count(1, MAX_CASES))] = defaults.TRAINING_CASES
    attribution: Annotated[
        bool, Option("Also train the dense model, and compare the graph's effects.", group=Group.CHECKS)
    ] = False


@dataclass(frozen=True, eq=False)
class ProfileOptions(CompressionOptions, WindowOptions, RunOptions):
    model: Annotated[
        "Location | PreTrainedModel", Option("A model folder, a Hub id or a bare config file.", reads="MODEL")
    ]
    out: Annotated[Location | None, Option("A folder for profile.json and the plots.", value="DIR")] = None
    _: KW_ONLY
    plan: Annotated[
        Location | Sequence[Location] | None,
        Option("A plan file to time.", shown="the model's own", reads="FILE", repeats=True),
    ] = None
    fraction: Annotated[
        float | Sequence[float] | None,
        Option(
            "Time this share of local heads: spread evenly, or by the scores of a DuoAttention --plan.",
            _FRACTION,
            shown=f"{defaults.DEFAULT_FRACTION}, if there is no plan",
            repeats=True,
        ),
    ] = None
    quick: Annotated[bool, Option("The shortest prefix, batches 1 and 4, 8 tokens, 2 rounds.")] = False
    prefix: Annotated[
        int | Sequence[int] | None,
        Option("A prompt length.", Count(1, MAX_TOKENS), Group.GRID, "2048, 4096, 8160", repeats=True),
    ] = None
    batch: Annotated[
        int | Sequence[int] | None,
        Option("A batch size.", Count(1, MAX_BATCH), Group.GRID, "1, 4, 8, 16", repeats=True),
    ] = None
    new_tokens: Annotated[int | None, Option("Tokens to decode.", Count(2, 65_536), Group.GRID, "32")] = None
    repeats: Annotated[int | None, Option("Rounds over the grid.", Count(1, 1000), Group.GRID, "3")] = None
    random_weights: Annotated[bool, Option("Read only the model's config.", group=Group.RUNNING)] = False
    compile: Annotated[
        bool, Option("Time FlexAttention and compiled decoding, the path for a GPU.", group=Group.RUNNING)
    ] = False


@dataclass(frozen=True, eq=False)
class ModulesOptions(PatternOptions, WindowOptions, TextOptions):
    out: Annotated[Location | None, Option("A folder for modules.json and the pictures.", value="DIR")] = None
    _: KW_ONLY
    documents: Annotated[int, Option("Documents to find modules on.", _ENOUGH_DOCUMENTS)] = 32
    context: Annotated[
        int | None,
        Option(
            "Tokens read from each document.",
            Count(2, MAX_TOKENS),
            shown=f"the model's, at most 8192; {NEURON_CONTEXT} for neurons",
        ),
    ] = None
    atoms: Annotated[str, Option("What to group.", Choice("heads", "neurons"))] = "heads"
    layer: Annotated[
        int | None, Option("The atoms' layer.", Count(0, 10_000), shown="all for heads, the middle one for neurons")
    ] = None
    metric: Annotated[
        str, Option("Compare what atoms write (l2), or what that does to the predictions.", Choice("l2", "fisher"))
    ] = "fisher"
    gate: Annotated[
        str | None,
        Option(
            "Take what a head reads beyond the window (local), or all that it writes.",
            Choice("local", "output"),
            shown="local for heads",
        ),
    ] = None
    plan: Annotated[Location | None, Option("The plan on the head map.", shown="the model's own", reads="FILE")] = None

    normalization: Annotated[
        str,
        Option("How to scale a coupling. dice is 2 G_ij / (G_ii + G_jj).", Choice("cosine", "dice"), Group.CONSENSUS),
    ] = defaults.NORMALIZATION
    collinear: Annotated[float, Option("Merge atoms from this absolute cosine on.", _SHARE, Group.CONSENSUS)] = (
        defaults.COLLINEAR
    )
    min_clusters: Annotated[int, Option("The fewest clusters for the eigengap.", Count(2, 10_000), Group.CONSENSUS)] = (
        defaults.MIN_CLUSTERS
    )
    max_clusters: Annotated[int, Option("The most clusters for the eigengap.", Count(2, 10_000), Group.CONSENSUS)] = (
        defaults.MAX_CLUSTERS
    )
    starts: Annotated[int, Option("Starts of k-means.", Count(1, 1000), Group.CONSENSUS)] = defaults.STARTS
    bootstraps: Annotated[int, Option("Resamples of the documents.", Count(2, 1000), Group.CONSENSUS)] = (
        defaults.BOOTSTRAPS
    )
    together: Annotated[float, Option("The share of bootstraps that links two atoms.", _SHARE, Group.CONSENSUS)] = (
        defaults.TOGETHER
    )
    min_size: Annotated[int, Option("The fewest atoms in a module.", Count(2, MAX_ATOMS), Group.CONSENSUS)] = (
        defaults.MIN_SIZE
    )
    max_share: Annotated[float, Option("The largest share of the atoms in one module.", _SHARE, Group.CONSENSUS)] = (
        defaults.MAX_SHARE
    )
    significance: Annotated[
        float, Option("The level of the test against noise. 1 leaves it out.", _SHARE, Group.CONSENSUS)
    ] = defaults.SIGNIFICANCE

    invariance: Annotated[bool, Option("Replay, rescale and split, and compare.", group=Group.CHECKS)] = False
    split_atoms: Annotated[
        int | None, Option("Atoms to split in halves.", Count(1, MAX_ATOMS), Group.CHECKS, str(defaults.SPLIT_ATOMS))
    ] = None
    max_exponent: Annotated[
        int | None,  # past 16, float32 cannot hold the squares
        Option("Rescale by 2 to at most this power.", Count(1, 16), Group.CHECKS, str(defaults.MAX_EXPONENT)),
    ] = None
    causal_data: Annotated[
        "DocumentSource", Option("Text to ablate on.", None, Group.CHECKS, "other documents of --data", reads="SRC")
    ] = None
    causal_documents: Annotated[
        int, Option("Documents to ablate on. 0 leaves the check out.", Count(0, MAX_DOCUMENTS), Group.CHECKS)
    ] = defaults.CAUSAL_DOCUMENTS
    random_sets: Annotated[int, Option("Random sets for each document and size.", Count(1, 1000), Group.CHECKS)] = (
        defaults.RANDOM_SETS
    )
    recall_probes: Annotated[
        int, Option("Probes for the heads that recall. 0 leaves them out.", Count(0, MAX_PROBES), Group.CHECKS)
    ] = RECALL_PROBES

    def __post_init__(self) -> None:
        super().__post_init__()
        check_product("--bootstraps times --starts", 100_000, self.bootstraps, self.starts)
        check_product("--bootstraps times --documents", 10 * MAX_STEPS, self.bootstraps, self.documents)
        check_product("--random-sets times --causal-documents", MAX_STEPS, self.random_sets, self.causal_documents)
        if self.max_clusters < self.min_clusters:
            raise StrataError(f"--max-clusters {self.max_clusters} is below --min-clusters {self.min_clusters}.")
        if 0 < self.causal_documents < MIN_DOCUMENTS:
            raise StrataError(f"--causal-documents must be 0, or at least {MIN_DOCUMENTS} for an interval.")
        if self.causal_data is not None and not self.causal_documents:
            raise StrataError("--causal-data and --causal-documents 0 contradict each other. Pass one of them.")
        if self.atoms == "neurons" and (self.gate == "local" or (self.plan, self.window) != (None, None)):
            raise StrataError("--gate local, --plan and --window apply only with --atoms heads.")
        if not self.invariance and (self.split_atoms, self.max_exponent) != (None, None):
            raise StrataError("--split-atoms and --max-exponent apply only with --invariance.")

    @property
    def chosen_gate(self) -> str:
        return self.gate or ("local" if self.atoms == "heads" else "output")

    @property
    def changes(self) -> tuple[int, int]:
        """The atoms to split, and the largest power of two to rescale by."""
        return self.split_atoms or defaults.SPLIT_ATOMS, self.max_exponent or defaults.MAX_EXPONENT
