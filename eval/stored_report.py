"""Reading report.json back."""

from pathlib import Path

from strata.convert.formats import build_record, check_format, read_json
from strata.errors_strata import StrataError
from strata.eval.report import REPORT_FORMAT, REPORT_VERSION, Report


def read_report(path: Path) -> Report:
    """`path` is the file, or the folder that holds it."""
    path = path / "report.json" if path.is_dir() else path
    content = read_json(path)
    try:
        check_format(content if isinstance(content, dict) else {}, REPORT_FORMAT, REPORT_VERSION, "report")
        return build_record(Report, content, "report")
    except StrataError as error:
        raise StrataError(f"{path}: {error}") from error


def read_confirmation(path: Path) -> Report:
    """A report with a verdict, and with the names that a card gives beside it."""
    report = read_report(path)
    try:
        names = [
            report.provenance["data"]["confirmation"]["name"],
            report.provenance.get("reference", {"name": ""})["name"],
        ]
    except (KeyError, TypeError):
        names = [None]
    if report.verdict is None or not all(isinstance(name, str) for name in names):
        raise StrataError(f"{path} holds no confirmation. Give the --out folder of `strata confirm`.")
    return report
