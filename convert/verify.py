"""Verifying a checkpoint folder from its hashes and tensors. No weights are built, and none of its code is run."""

import json
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch

from strata.configuration_strata import CALIBRATION_FILE, StrataConfig
from strata.convert.families import (
    EMBEDDING,
    FAMILIES,
    LM_HEAD,
    STALE_BUFFERS,
    Shape,
    convert_tensors,
    expected_shapes,
    family_of,
)
from strata.convert.formats import (
    INDEX,
    WEIGHTS,
    file_sha256,
    read_header,
    read_json,
    read_manifest,
    read_other_files,
    read_tensors,
)
from strata.convert.hosting import check_remote_code, find_misfits, stock_class
from strata.convert.hub import Files, HubError
from strata.convert.plan import count_modes, describe_counts, hash_tensors, read_plan
from strata.convert.pretrained import Pretrained, reading
from strata.convert.save import code_files
from strata.convert.source import ADAPTER_CONFIG, native_config, read_plain_config
from strata.convert.weights import MERGE_FIRST
from strata.errors_strata import StrataError
from strata.graph_adapter_strata import GraphAdapter
from strata.hosted_strata import stock_config_of
from strata.modeling_strata import StrataForCausalLM
from strata.plan_strata import COMPRESSION_FIELDS, Plan
from strata.quantization_strata import Calibration
from strata.saving_strata import CARD, MANIFEST, REPORT, without_claims

VERIFICATION_VERSION = 1
# No loader reads these, and a repository gathers them.
READING_MATTER = re.compile(r"(?!.*(?:vocab|merges)\.txt).*(?:\.(?:md|txt|pdf|png|jpe?g|gif|svg)|LICENSE|NOTICE)", re.I)


@dataclass(frozen=True)
class Failure:
    file: str
    check: str
    problem: str


@dataclass(frozen=True)
class Check:
    name: str
    passed: bool | None  # None: it could not be run
    detail: str


@dataclass(frozen=True)
class Verification:
    name: str
    commit: str | None
    layout: str  # "strata", "stock" or "release"
    heads: dict[str, int] | None
    checks: list[Check]
    failures: list[Failure]
    notes: list[str]

    @property
    def passed(self) -> bool:
        return not self.failures

    def to_dict(self) -> dict[str, Any]:
        return {"format": "strata-verification", "version": VERIFICATION_VERSION, "passed": self.passed, **asdict(self)}


@dataclass
class Findings:
    files: Files
    checks: list[Check] = field(default_factory=list)
    failures: list[Failure] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    heads: dict[str, int] | None = None

    def fail(self, check: str, file: str, problem: str) -> None:
        self.failures.append(Failure(file, check, problem))

    def done(self, check: str, detail: str) -> None:
        self.checks.append(Check(check, all(failure.check != check for failure in self.failures), detail))

    def skip(self, check: str, why: str) -> None:
        self.checks.append(Check(check, None, why))

    def fetch(self, check: str, name: str) -> Path | None:
        """None, after a failure, for a file that is absent or not ours to read. A Hub error is no finding."""
        if self.files.leaves(name):
            self.fail(check, name, "leads out of the folder, so it was not read")
        elif not self.files.has(name):
            self.fail(check, name, "is missing")
        else:
            return self.files.fetch(name)
        return None

    @contextmanager
    def reading(self, check: str, name: str) -> Iterator[None]:
        """An error in the block is a failure of the file `name`."""
        try:
            yield
        except HubError:
            raise
        except (StrataError, OSError) as error:
            message = re.sub(rf"^(?:.*/)?{re.escape(name)}[:,]? ", "", str(error), count=1)
            self.fail(check, name, message.rstrip("."))

    def check_hashes(
        self, hashes: Iterable[tuple[str, str]], lists: list[str], all_listed: bool = True, others: Collection[str] = ()
    ) -> None:
        """`all_listed` makes a file without a hash a failure, unless it is among `others` or only for people."""
        listed = dict.fromkeys(hashes)
        for name, digest in listed:
            if path := self.fetch("hashes", name):
                with self.reading("hashes", name):
                    if file_sha256(path) != digest.lower():
                        self.fail("hashes", name, f"has another SHA-256 than {' or '.join(lists)} lists")
        known = {name for name, _ in listed}
        extra = [name for name in self.files.names if name not in known and name not in lists]
        harmless = [name for name in extra if not all_listed or name in others or READING_MATTER.fullmatch(name)]
        for name in sorted(set(extra) - set(harmless)):
            self.fail("hashes", name, f"is not listed in {' or '.join(lists)}")
        if harmless:
            self.notes.append(f"No hash is listed for {', '.join(harmless)}.")
        self.done("hashes", f"{len(known)} files, by {' and '.join(lists)}")

    def result(self, layout: str) -> Verification:
        files, notes = self.files, list(self.notes)
        if files.commit and files.folder:
            notes.append("HF_HUB_OFFLINE is set, so this is the cache's copy. What was never downloaded is missing.")
        return Verification(files.name, files.commit, layout, self.heads, self.checks, self.failures, notes)


CONFIG = "config.json"
_FLOATS = ("F16", "BF16", "F32", "F64")
_DTYPES = ("float16", "bfloat16", "float32", "float64")
_LONGEST_CONTEXT = 2**32
_SIBLING = re.compile(r"^\s*from \.(\w+) import", re.MULTILINE)


def _read_object(found: Findings, check: str, name: str) -> dict[str, Any] | None:
    if path := found.fetch(check, name):
        with found.reading(check, name):
            content = read_json(path)
            if not isinstance(content, dict):
                raise StrataError("is not a JSON object")
            return content
    return None


def _check_manifest(found: Findings) -> None:
    if not found.files.has(MANIFEST):
        return found.skip("hashes", f"there is no {MANIFEST}, as in a folder from plain save_pretrained")
    hashes, others = None, []
    if path := found.fetch("hashes", MANIFEST):
        with found.reading("hashes", MANIFEST):
            hashes, others = read_manifest(path), read_other_files(path)
    if hashes is None:
        return found.done("hashes", f"{MANIFEST} cannot be read")
    return found.check_hashes(hashes.items(), [MANIFEST], others=others)


def _read_config(found: Findings) -> tuple[str, Any] | None:
    """The model type, and a StrataConfig. A stock model that does not fit our own decoder keeps its own config."""
    result = None
    if _read_object(found, "config", CONFIG) is not None:
        with found.reading("config", CONFIG):
            config = read_plain_config(Pretrained(CONFIG, None, found.files.fetch(CONFIG)))
            with reading("config", CONFIG):
                if config.model_type != StrataConfig.model_type:
                    check_remote_code(config)
                    stock_class(config)
                elif config.is_hosted:
                    stock_class(stock_config_of(config))
                result = family_of(config.model_type) or config.model_type, native_config(config) or config
    found.done("config", f"model_type {result[0]}" if result else f"{CONFIG} cannot be used")
    return result


def _check_code(found: Findings) -> None:
    """Every module that `trust_remote_code` would import is there."""
    wanted: list[str] = []
    for name in filter(found.files.has, (CONFIG, "tokenizer_config.json")):
        classes = (_read_object(found, "code", name) or {}).get("auto_map")
        wanted += re.findall(r"'(\w+)\.\w+'", repr(classes))
    installed, changed, seen = {path.name: path for path in code_files()}, [], set()
    while wanted:
        if (name := f"{wanted.pop()}.py") not in seen:
            seen.add(name)
            if path := found.fetch("code", name):
                text = path.read_text(encoding="utf-8", errors="replace")
                wanted += _SIBLING.findall(text)
                if name not in installed or text != installed[name].read_text(encoding="utf-8"):
                    changed.append(name)
    if changed:
        found.notes.append(
            f"Not the code of this version of Strata, so read before trusting: {', '.join(sorted(changed))}."
        )
    found.done("code", f"{len(seen)} files for trust_remote_code")


def _stored_tensors(
    found: Findings, all_floats: bool
) -> tuple[dict[str, tuple[str, Shape]], dict[str, str] | None, set[str]]:
    """Each tensor's file and shape, the index if there is one, and the files that could not be read."""
    index, shards = None, [WEIGHTS]
    if found.files.has(INDEX) and found.files.has(WEIGHTS):
        found.fail("tensors", INDEX, f"stands beside {WEIGHTS}, so one of the two is left over")
    elif found.files.has(INDEX):
        index = (_read_object(found, "tensors", INDEX) or {"weight_map": {}}).get("weight_map")
        if not isinstance(index, dict) or not all(isinstance(shard, str) for shard in index.values()):
            found.fail("tensors", INDEX, 'has no "weight_map" from tensors to files')
            index = {}
        shards = sorted(set(index.values()))
    tensors: dict[str, tuple[str, Shape]] = {}
    unread = set(shards) or {INDEX}
    for shard in shards:
        if not (path := found.fetch("tensors", shard)):
            continue
        with found.reading("tensors", shard):
            for name, (shape, dtype) in read_header(path).items():
                if name in tensors:
                    found.fail("tensors", shard, f"holds {name}, and so does {tensors[name][0]}")
                elif index is not None and index.get(name) != shard:
                    found.fail("tensors", INDEX, f"does not say that {name} is in {shard}")
                if all_floats and dtype not in _FLOATS and not STALE_BUFFERS.fullmatch(name):
                    found.fail("tensors", shard, f"holds {name} as {dtype}, which is no floating-point type")
                tensors[name] = shard, shape
            unread.remove(shard)
    return tensors, index, unread


def _as_ours(model_type: str, name: str, shape: Shape) -> list[tuple[str, Shape]]:
    """The names and shapes that a stored tensor has in a StrataForCausalLM."""
    prefix = "transformer." if model_type == "gpt2" else "model."
    whole = name if name.startswith((prefix, "lm_head.")) else prefix + name  # a base model saves none
    if model_type not in FAMILIES:
        return [(whole, shape)]
    if STALE_BUFFERS.fullmatch(whole):
        return []
    try:
        parts = convert_tensors(model_type, {whole: torch.empty(shape, device="meta")})
        return [(part, tuple(tensor.shape)) for part, tensor in parts]
    except (ValueError, RuntimeError):
        return [(whole, shape)]


def _section(report: dict[str, Any], key: str) -> dict[str, Any]:
    part = report.get(key)
    return part if isinstance(part, dict) else {}


def _is_quantized(config: Any) -> bool:
    return getattr(config, "quantization_config", None) is not None


def has_native_tensors(config: Any) -> bool:
    """Whether the files hold the tensors of our own decoder, as they are in memory. Others are changed as they load."""
    return isinstance(config, StrataConfig) and not config.is_hosted and not _is_quantized(config)


def stored_sha256(shards: Iterable[Path]) -> str:
    """A hash of the tensors as these files hold them, whatever the sharding."""
    paths = {name: path for path in shards for name in read_header(path)}
    return hash_tensors(zip(sorted(paths), read_tensors(paths, sorted(paths)), strict=True))


def _are_measured(paths: dict[str, Path], config: StrataConfig, facts: dict[str, Any]) -> bool:
    if not has_native_tensors(config):
        return stored_sha256(set(paths.values())) == facts.get("stored_sha256")
    names = sorted({*paths, LM_HEAD})
    stored = (name if name in paths else EMBEDDING for name in names)  # a tied head is hashed, but not stored
    tensors = zip(names, read_tensors(paths, stored), strict=True)
    return EMBEDDING in paths and hash_tensors(tensors) == facts.get("weights_sha256")


def _check_measured(
    found: Findings, shards: dict[str, str], config: StrataConfig, report: dict[str, Any] | None
) -> None:
    """The report, and so the card, must speak of these weights. A manifest cannot show that: it can be written anew."""
    files = found.files
    if report is None:
        if not files.has(REPORT) and files.has(CARD) and not files.leaves(CARD) and without_claims(files.fetch(CARD)):
            found.fail("tensors", CARD, f"gives the figures of a {REPORT} that is missing, so they may be of others")
        return
    fetched = {shard: files.fetch(shard) for shard in set(shards.values())}
    if not _are_measured(
        {name: fetched[shard] for name, shard in shards.items()}, config, _section(report, "provenance")
    ):
        found.fail(
            "tensors",
            REPORT,
            "was made for other weights, so they have changed, and the card's figures do not hold. If that was meant, "
            "`strata convert` writes a folder with a new card",
        )
    if files.has(ADAPTER_CONFIG):
        problem = f"changes the model as it loads, so the card's figures do not hold. {MERGE_FIRST.rstrip('.')}"
        found.fail("tensors", ADAPTER_CONFIG, problem)


Stored = dict[str, tuple[str, Shape]]  # each tensor's file and shape


def _fit_native(
    found: Findings,
    model_type: str,
    config: StrataConfig,
    tensors: Stored,
    index: dict[str, str] | None,
    unread: set[str],
) -> None:
    expected = expected_shapes(config)
    allowed = expected | {LM_HEAD: expected[EMBEDDING]}
    if config.architectures == ["StrataModel"]:
        expected.pop(LM_HEAD, None)
    for stored, (shard, stored_shape) in tensors.items():
        for name, shape in _as_ours(model_type, stored, stored_shape):
            expected.pop(name, None)
            if name not in allowed:
                found.fail("tensors", shard, f"holds {stored} {list(stored_shape)}, for which {CONFIG} has no place")
            elif shape != allowed[name]:
                found.fail("tensors", shard, f"holds {name} as {list(shape)}, but {CONFIG} needs {list(allowed[name])}")
    for name, shape in expected.items():
        shard = WEIGHTS if index is None else index.get(name) or index.get(name.removeprefix("model."), INDEX)
        if shard not in unread:  # that file has failed already, and once is enough
            found.fail("tensors", shard, f"lacks {name} {list(shape)}")


def _fit_loaded(found: Findings, config: Any, tensors: Stored, index: dict[str, str] | None) -> None:
    """The class that loads these tensors knows their names, so it is asked."""
    shapes, adapter, whole = (
        {name: shape for name, (_, shape) in tensors.items()},
        {},
        WEIGHTS if index is None else INDEX,
    )
    with found.reading("tensors", whole), reading("tensors", whole):
        if not isinstance(config, StrataConfig):
            misfits = find_misfits(stock_class(config), config, shapes)
        elif not config.is_hosted:
            misfits = find_misfits(StrataForCausalLM, config, shapes)
        else:
            with torch.device("meta"):
                adapter = dict(GraphAdapter(config).state_dict()) if config.programs else {}
            if adapter and _is_quantized(config):  # with its parts under the quantizer's names
                shapes, adapter = {name: shape for name, shape in shapes.items() if "graph_adapter." not in name}, {}
            stock = stock_config_of(config)
            misfits = find_misfits(stock_class(stock), stock, shapes)
        for name in misfits.unexpected:
            shard, shape = tensors.get(name, (whole, None))
            if (part := adapter.pop(name.partition("graph_adapter.")[2], None)) is None:
                found.fail("tensors", shard, f"holds {name}, for which {CONFIG} has no place")
            elif shape != part.shape:
                misfits.mismatched.append((name, shape or (), tuple(part.shape)))
        for name, shape, needed in misfits.mismatched:
            shard = tensors.get(name, (whole,))[0]
            found.fail("tensors", shard, f"holds {name} as {list(shape)}, but {CONFIG} needs {list(needed)}")
        missing = misfits.missing | {f"graph_adapter.{name}": tuple(part.shape) for name, part in adapter.items()}
        for name, shape in missing.items():
            found.fail("tensors", (index or {}).get(name, whole), f"lacks {name} {list(shape)}")


def _check_tensors(found: Findings, source: tuple[str, Any] | None, report: dict[str, Any] | None) -> None:
    tensors, index, unread = _stored_tensors(found, all_floats=source is not None and has_native_tensors(source[1]))
    if source is None:
        return found.done("tensors", f"{len(tensors)} in whole files; without a config their shapes are not known")
    model_type, config = source
    if has_native_tensors(config):
        _fit_native(found, model_type, config, tensors, index, unread)
    elif not unread:  # such a file has failed already, and once is enough
        _fit_loaded(found, config, tensors, index)
    if _is_quantized(config):
        found.notes.append("The weights are quantized. Each matrix must be there, but its parts are not checked.")
    if model_type == StrataConfig.model_type and all(failure.check != "tensors" for failure in found.failures):
        _check_measured(found, {name: shard for name, (shard, _) in tensors.items()}, config, report)
    return found.done("tensors", f"{len(tensors)}, by the safetensors headers")


def _compare_rows(found: Findings, noun: str, *plans: Iterable[Any]) -> None:
    for layer, (stored, actual) in enumerate(zip(*plans, strict=True)):
        if stored != actual:
            rows = f"{json.dumps(stored)}, but {json.dumps(actual)}"
            return found.fail("plan", "plan.json", f"layer {layer} has the {noun} {rows} in {CONFIG}")
    return None


def _compare_plans(found: Findings, path: Path, config: StrataConfig) -> None:
    actual = config.plan
    base = actual.dense().with_fields(key_centers=config.key_centers)  # or a silent file would take the config's bits
    stored = read_plan(path, base, with_calibration=False)
    differing = [
        f"layer {layer}, head {head} is {mode}, but {other} in {CONFIG}"
        for layer, rows in enumerate(zip(stored.head_modes, actual.head_modes, strict=True))
        for head, (mode, other) in enumerate(zip(*rows, strict=True))
        if mode != other
    ]
    if differing:
        more = f"; {len(differing) - 1} more heads differ" if len(differing) > 1 else ""
        found.fail("plan", "plan.json", differing[0] + more)
    elif stored.fields.head_windows or actual.fields.head_windows:
        windows = ([[head.window for head in row] for row in plan.heads] for plan in (stored, actual))
        _compare_rows(found, "windows", *windows)
    bits = (plan.fields.head_bits or [None] * len(plan.layers) for plan in (stored, actual))
    _compare_rows(found, "head_bits", *bits)
    for key in ("local_window", "sink_tokens"):
        if (value := getattr(stored.fields, key)) != getattr(config, key):
            found.fail("plan", "plan.json", f"{key} is {value}, but {getattr(config, key)} in {CONFIG}")
    for key in COMPRESSION_FIELDS:
        value, other = (plan.compression_settings.get(key) or None for plan in (stored, actual))
        if value != other and key != "head_bits":
            found.fail("plan", "plan.json", f"{key} is {value!s:.20}, but {other!s:.20} in {CONFIG}")


def _check_plan(found: Findings, config: StrataConfig) -> None:
    if not found.files.has("plan.json"):
        return found.skip("plan", f"there is no plan.json; the model reads its plan from {CONFIG}")
    if path := found.fetch("plan", "plan.json"):
        with found.reading("plan", "plan.json"):
            _compare_plans(found, path, config)
    return found.done("plan", f"plan.json against the modes, windows, sinks and compression of {CONFIG}")


def _check_calibration(found: Findings, config: StrataConfig) -> None:
    if config.calibration is None:
        return
    if path := found.fetch("calibration", CALIBRATION_FILE):
        with found.reading("calibration", CALIBRATION_FILE):
            Calibration.read(path, config.calibration).check(config.attention_layers)
    found.done("calibration", f"{CALIBRATION_FILE} against the hash and the shapes of {CONFIG}")


def _check_bytes(found: Findings, plan: Plan, kv: dict[str, Any]) -> None:
    context, dtype, told = kv.get("context"), kv.get("dtype"), kv.get("needed_bytes")
    if type(context) is not int or not 1 <= context <= _LONGEST_CONTEXT or dtype not in _DTYPES:
        found.fail("modes", REPORT, "gives no context or no dtype for its bytes")
    elif told != (needed := plan.nbytes(context, getattr(torch, dtype))):
        found.fail("modes", REPORT, f"gives {told!r:.20} bytes at {context} tokens, but the cache stores {needed}")


def _check_modes(found: Findings, config: StrataConfig, report: dict[str, Any] | None) -> None:
    """The report, and so the card, must speak of the plan that the model runs."""
    plan = config.plan
    found.heads = counts = count_modes(plan.head_modes)
    if report is not None:
        if (told := {key: _section(report, "kv").get(key) for key in counts}) != counts:
            found.fail("modes", REPORT, f"counts {describe_counts(told)}, which {CONFIG} does not have")
        elif _section(report, "provenance").get("plan_sha256") != plan.sha256:
            found.fail("modes", REPORT, f"was made for another plan than that of {CONFIG}")
        else:
            _check_bytes(found, plan, _section(report, "kv"))
    found.done("modes", describe_counts(counts))


def verify_checkpoint(files: Files, hashes: bool = True) -> Verification:
    if not any(map(files.has, (CONFIG, MANIFEST, WEIGHTS, INDEX))):
        lacks = f"it has no {CONFIG}, no {MANIFEST} and no {WEIGHTS}."
        advice = f" {MERGE_FIRST}" if files.has(ADAPTER_CONFIG) else ""
        raise StrataError(f"{files.location} is no checkpoint: {lacks}{advice}")
    found = Findings(files)
    if hashes:
        _check_manifest(found)
    source = _read_config(found)
    is_strata = source is not None and source[0] == StrataConfig.model_type
    report = _read_object(found, "modes", REPORT) if is_strata and files.has(REPORT) else None
    _check_tensors(found, source, report)
    if source is not None and not is_strata:
        found.skip("plan", f"a stock {source[0]} model has none; `strata shrink` makes one")
        return found.result("stock")
    if source is None:
        found.skip("plan", f"it needs {CONFIG}")
    else:
        _check_code(found)
        _check_plan(found, source[1])
        _check_calibration(found, source[1])
        _check_modes(found, source[1], report)
    return found.result("strata")
