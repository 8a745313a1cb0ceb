"""The report's table of the command, checksums and parameters that reproduce a run."""

from importlib import metadata
from typing import Any

from fastcxr._utils.messages import Message, join_messages
from fastcxr._utils.text_table import Table
from fastcxr.datasets.dataset import Dataset
from fastcxr.datasets.filters import redact_filter
from fastcxr.datasets.public_values import format_parameters
from fastcxr.workflows.data.prepared_dataset import InputRows


def build_provenance_table(record: dict[str, Any], input_rows: InputRows, command: str) -> Table:
    """Return the command, checksums and parameters of `record`, the result of a `to_dict` call."""
    run = dict(record["run"])
    by_method = {name: method["run"]["settings"] for name, method in record.get("methods", {}).items()}
    parameter_sets = {"settings": run.pop("settings")} if "settings" in run else by_method
    libraries = ", ".join(f"{name} {metadata.version(name)}" for name in ("numpy", "scipy", "scikit-learn"))
    rows = [
        ["command", command],
        *_build_checksum_rows(record["data"]["checksums"], input_rows),
        *(
            [name, _format_filters(dataset)]
            for name, dataset in zip(("filters", "test filters"), input_rows.inputs, strict=False)
        ),
        *map(list, run.items()),
        ["libraries", libraries],
        *([name, format_parameters(parameters)] for name, parameters in parameter_sets.items()),
    ]
    rows = [row for row in rows if row[1] not in ("", None)]
    return Table("To repeat this run", ["item", "value"], rows, text_columns=2)


def _format_filters(dataset: Dataset) -> Message:
    # A store's filters are plain strings, possibly from a version with other rules.
    filters = (
        text if isinstance(text, Message) else redact_filter(text, dataset.table, dataset.roles)
        for text in dataset.filters
    )
    return join_messages("; ", filters)


def _build_checksum_rows(checksums: dict[str, str], input_rows: InputRows) -> list[list[str]]:
    """Return a row for each checksum. Its public name is the file's role in the run."""
    descriptions = {name: name for name in ("the images' pixels", "the store's model")}
    for dataset in (input_rows.dataset, *input_rows.inputs):
        descriptions |= {name: "a joined table or a filter's list" for name, _ in dataset.digests}
    for dataset, role in reversed(list(zip(input_rows.inputs, ("the input", "the test input"), strict=False))):
        descriptions |= {prefix + dataset.origin: prefix + role for prefix in ("", "the rows of ", "the table behind ")}
    return [
        [Message(f"SHA-256 of {name}", f"SHA-256 of {descriptions.get(name, 'the model')}"), digest]
        for name, digest in checksums.items()
    ]
