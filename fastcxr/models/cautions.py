"""The cautions that a model's training record attaches to each of its predictions."""

from fastcxr._utils.messages import format_list, log, mark_public
from fastcxr.models.training_record import get_training_record

MIN_RELIABLE_AUC = 0.65
_NO_FINDING_NOTICE = '"No Finding" does not mean normal: it only means that no finding reached its threshold.'


def get_unreliable_findings(model: object) -> dict[str, float]:
    """Return the recorded held-out AUC of each finding of `model` for which it is below `MIN_RELIABLE_AUC`."""
    record = get_training_record(model)
    finding_aucs = (record.finding_aucs if record else None) or {}
    return {name: auc for name, auc in finding_aucs.items() if auc < MIN_RELIABLE_AUC}


def format_finding_auc(auc: float) -> str:
    """Format `auc` with 3 decimals, or with as many as keep it on its side of `MIN_RELIABLE_AUC`."""
    decimal_count = 3
    while auc < MIN_RELIABLE_AUC <= round(auc, decimal_count):
        decimal_count += 1
    return f"{auc:.{decimal_count}f}"


def format_unreliable_findings(model: object) -> str:
    """Return a sentence that names the unreliable findings of `model`, or "" if it has none."""
    entries = [f"{name} ({format_finding_auc(auc)})" for name, auc in get_unreliable_findings(model).items()]
    if not entries:
        return ""
    return f"Unreliable findings, whose held-out AUC is below {MIN_RELIABLE_AUC}: {format_list(entries)}."


def log_cautions(model: object, *, predicts_no_finding: bool = False) -> None:
    """Log the notice of `model` and its unreliable findings, if it has any.

    If `predicts_no_finding` is true, the notice also states that this prediction does not mean normal.
    """
    record = get_training_record(model)
    notice = record.notice if record else None
    if notice and predicts_no_finding:
        notice = f"{notice} {_NO_FINDING_NOTICE}"
    for text in filter(None, [notice, format_unreliable_findings(model)]):
        log.warning(mark_public(text))
