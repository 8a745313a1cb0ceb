"""`monitor` excludes images that were taken at or after the outcome."""

import pytest

import fastcxr
from fastcxr.exceptions import TableError
from fastcxr.tasks.selection import create_task
from fastcxr.workflows.monitor import _build_patient_sequences


@pytest.fixture
def count_usable_images(tmp_path):
    """A function from (outcome per image, outcome time) pairs to the usable image counts and `before_outcome`."""

    def count_images(patients, outcome_time="when", days=(0, 1, 2, 3)):
        rows = [
            f"{patient}-{visit}.png,{patient},{day},{outcome.strip()},{when}"
            for patient, (outcomes, when) in enumerate([*patients, ("NNNN", "")])
            for visit, (day, outcome) in enumerate(zip(days, outcomes, strict=True))
        ]
        (tmp_path / "m.csv").write_text("\n".join(["path,patient,offset,icu,when", *rows]))
        sequences, _, before_outcome = _build_patient_sequences(
            fastcxr.load_dataset(tmp_path / "m.csv"), "icu", create_task("Y"), None, outcome_time, None
        )
        return [len(rows) for rows in sequences[:-1]], before_outcome

    return count_images


DATES = [f"2020-03-0{day}" for day in range(1, 5)]


@pytest.mark.parametrize(("when", "days"), [("2020-03-03", range(4)), (2, DATES), (43893, range(4))])
def test_build_patient_sequences_rejects_mismatched_time_units(count_usable_images, when, days):
    with pytest.raises(TableError, match=r"'when'.*'offset'"):
        count_usable_images([("YYYY", when)], days=days)


def test_build_patient_sequences_excludes_images_from_the_outcome_day(count_usable_images):
    assert count_usable_images([("YYYY", "2020-03-03 14:00")], days=DATES) == ([2], True)


def test_build_patient_sequences_excludes_positive_patients_without_a_time(count_usable_images, caplog):
    assert count_usable_images([("YYYY", 3), ("YYYY", ""), ("NNYY", ""), ("N  Y", "")]) == ([3, 0, 2, 1], True)
    assert "Excluded 1 patient with the outcome but no 'when'" in caplog.text


def test_build_patient_sequences_flags_any_missing_outcome_time(count_usable_images, caplog):
    assert count_usable_images([("NNYY", "")], None) == ([2], True)
    assert "outcome time is unknown" not in caplog.text
    assert count_usable_images([("NNYY", ""), ("YYYY", "")], None) == ([2, 4], False)
    assert "outcome time is unknown for 1 patient" in caplog.text
