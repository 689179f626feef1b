"""MMLU's and C-Eval's own CSV files, as tasks of lm-evaluation-harness."""

import csv
from pathlib import Path
from typing import Any

from mindspeed_adapter.errors import AdapterError
from mindspeed_adapter.messages import nearest_path

LETTERS = ("A", "B", "C", "D")
# The split that has answers, the line about the subject, and the one that asks: each paper's own.
EXAMS = {
    "mmlu": (
        "test",
        "The following are multiple choice questions (with answers) about {{subject}}.\n\n",
        "Answer:",
    ),
    "ceval": ("val", "以下是中国关于{{subject}}的单项选择题，请选出其中的正确答案。\n\n", "答案："),  # noqa: RUF001
}


def read_tasks(exam: str, folder: Path) -> list[dict[str, Any]]:
    """One for each SUBJECT_test.csv or SUBJECT_val.csv, in `folder` or in its split's folder."""
    split, description, cue = EXAMS[exam]
    paths = sorted(folder.glob(f"*_{split}.csv")) or sorted(folder.glob(f"{split}/*_{split}.csv"))
    if not (paths := [path for path in paths if not path.name.startswith(".")]):
        hint = "" if folder.exists() else nearest_path(str(folder))
        raise AdapterError(f"{folder} has no file named SUBJECT_{split}.csv, as {exam} does.{hint}")
    return [
        _task(exam, path, path.stem.removesuffix(f"_{split}"), description, cue) for path in paths
    ]


def _task(exam: str, path: Path, subject: str, description: str, cue: str) -> dict[str, Any]:
    from datasets import Dataset, DatasetDict

    files = {"test": path}
    if (examples := path.resolve().parent.with_name("dev") / f"{subject}_dev.csv").is_file():
        files["dev"] = examples
    splits = {name: Dataset.from_list(_rows(x, subject, cue)) for name, x in files.items()}
    return {
        "task": f"{exam}_{subject}",
        "custom_dataset": lambda **_: DatasetDict(splits),
        "test_split": "test",
        "fewshot_split": "dev" if "dev" in splits else None,
        "fewshot_config": {"sampler": "first_n"},
        "num_fewshot": min(5, len(splits.get("dev", ()))),
        "output_type": "multiple_choice",
        "description": description,
        "doc_to_text": "text",
        "doc_to_choice": list(LETTERS),
        "doc_to_target": "answer",
        "metric_list": [{"metric": "acc", "aggregation": "mean", "higher_is_better": True}],
    }


def _rows(path: Path, subject: str, cue: str) -> list[dict[str, Any]]:
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            rows = [(n, row) for n, row in enumerate(csv.reader(file), 1) if "".join(row).strip()]
    except (OSError, UnicodeError, csv.Error) as error:
        raise AdapterError(f"{path} cannot be read as a UTF-8 CSV file: {error}") from error
    header = [name.strip().lower() for name in rows[0][1]] if rows else []
    names = ("question", "a", "b", "c", "d", "answer")
    columns = list(range(6))
    if {*names} <= {*header}:
        columns, rows = list(map(header.index, names)), rows[1:]
    found = []
    for number, row in rows:
        if len(row) <= max(columns) or (answer := row[columns[5]].strip().upper()) not in LETTERS:
            raise AdapterError(
                f"{path}, row {number}: expected a question, four choices and one of A to D, "
                "between commas."
            )
        choices = "".join(f"{x}. {row[n]}\n" for x, n in zip(LETTERS, columns[1:], strict=False))
        text = f"{row[columns[0]].strip()}\n{choices}{cue}"
        found.append(
            {"text": text, "answer": LETTERS.index(answer), "subject": subject.replace("_", " ")}
        )
    if not found:
        raise AdapterError(f"{path} has no question.")
    return found
