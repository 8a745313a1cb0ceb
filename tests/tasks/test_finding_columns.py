"""With findings="all", only columns that are known findings are selected implicitly."""

import pandas as pd
import pytest

import fastcxr
from fastcxr.datasets.finding_names import is_finding_name
from fastcxr.exceptions import TableError
from fastcxr.tasks.selection import create_task

NIH = (
    "Atelectasis,Cardiomegaly,Effusion,Infiltration,Mass,Nodule,Pneumonia,Emphysema,Fibrosis,Pleural_Thickening,Hernia"
)
CHEXPERT = "Enlarged Cardiomediastinum,Lung Opacity,Lung Lesion,Edema,Pleural Other,Fracture,Support Devices"
VINDR = "Aortic enlargement,Enlarged PA,ILD,Lung cavity,Nodule/Mass,Rib fracture,COPD,Lung tumor,Other diseases"


def encode_findings(columns, findings, map_labels=None):
    table = pd.DataFrame({"path": ["a.png", "b.png", "c.png"], **columns})
    encoder, y_true = create_task(None, map_labels, None, findings).encoder.encode(
        fastcxr.load_dataset(table, tags=False)
    )
    return encoder.names, y_true.tolist()


def test_is_finding_name_accepts_columns_of_public_datasets():
    assert [name for name in f"{NIH},{CHEXPERT},{VINDR}".split(",") if not is_finding_name(name)] == []


@pytest.mark.parametrize("name", ["died", "smoker", "qc_pass", "pneumonia_vaccine", "history of TB", "body mass"])
def test_encode_rejects_unrecognised_column_unless_requested(name):
    columns = {"Edema": [1, 0, 0], name: [0, 1, 1]}
    with pytest.raises(TableError, match=name):
        encode_findings(columns, "all")
    assert encode_findings(columns, "all", {name: None})[0] == encode_findings(columns, "Edema")[0] == ("Edema",)
    expected = ("Edema", name), [[1, 0], [0, 1], [0, 1]]
    assert encode_findings(columns, "all", {name: name}) == encode_findings(columns, f"Edema,{name}") == expected


def test_encode_ignores_outcome_column_when_finding_unannotated_rows():
    columns = {"Edema": ["1", "0", ""], "died": [0, 1, 1]}
    assert encode_findings(columns, "Edema")[1] == [[1], [0], [-1]]
