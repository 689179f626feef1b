"""`evaluate`: a model's scores, by lm-evaluation-harness."""

import argparse
import importlib.util
import json
import logging
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from mindspeed_adapter.cli import exams
from mindspeed_adapter.cli.table import markdown_table
from mindspeed_adapter.data.options import positive
from mindspeed_adapter.errors import AdapterError
from mindspeed_adapter.hf import running
from mindspeed_adapter.messages import drop_records
from mindspeed_adapter.patching.swap import swapped


def add_arguments(parser: argparse.ArgumentParser) -> None:
    running.add_model_arguments(parser)
    add_task_arguments(parser)
    parser.add_argument("--apply-chat-template", action="store_true", help="ask in a user's turn")


def add_task_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--tasks", "--task", nargs="+", required=True, help="the harness's names, such as mmlu")
    add("--task-data-path", nargs="+", type=Path, help="a folder of CSV files for mmlu or ceval")
    add("--include-path", help="a folder of the harness's task files")
    add("--num-fewshot", type=int, help="default: the task's")
    add("--limit", "--max-eval-samples", type=positive, help="questions of each task")
    add("--batch-size", "--evaluation-batch-size", type=positive, default=1)
    add("--output", type=Path, help="also write the scores here, as JSON")


def run(args: argparse.Namespace) -> int:
    if not importlib.util.find_spec("lm_eval"):
        raise AdapterError("evaluate needs the harness. Run `pip install 'lm-eval[hf]'`.")
    if args.output and not args.output.absolute().parent.is_dir():
        raise AdapterError(f"--output {args.output}: its folder does not exist.")
    from lm_eval import evaluator

    # Its notes are about calling it from Python, and it asks git about the working folder.
    logging.getLogger("lm_eval").setLevel(logging.WARNING)
    drop_records("lm_eval.models.huggingface", "`pretrained` model kwarg")
    drop_records("lm_eval.models.huggingface", "Passed an already-initialized")
    logging.getLogger("lm_eval.api.task").addFilter(lambda x: "--metadata" not in str(x.msg))
    with redirect_stdout(sys.stderr), swapped(evaluator, get_git_commit_hash=lambda: None):
        rows = _scores(args)
    print(markdown_table([row | {"value": f"{row['value']:.4f}"} for row in rows]))
    if args.output:
        args.output.write_text(json.dumps(rows, indent=2) + "\n")
    return 0


def _scores(args: argparse.Namespace) -> list[dict[str, Any]]:
    from lm_eval import simple_evaluate
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    names = [name for each in args.tasks for name in each.split(",") if name]
    manager = TaskManager(include_path=args.include_path, include_defaults=not args.task_data_path)
    tasks: list = names
    if args.task_data_path:
        if len(names) != len(args.task_data_path) or set(names) - exams.EXAMS.keys():
            raise AdapterError(
                "--task-data-path has one folder for each task, and those are mmlu or ceval. "
                "Without it, the harness fetches a task's data."
            )
        given = zip(names, args.task_data_path, strict=True)
        tasks = [task for name, folder in given for task in exams.read_tasks(name, folder)]
    elif unknown := [name for name in names if name not in manager.all_tasks]:
        raise AdapterError(f"The harness has no task {unknown[0]}. `lm-eval ls tasks` lists them.")
    model, tokenizer = running.load(args)
    if template := getattr(args, "template", None):
        tokenizer.chat_template = template
    if args.apply_chat_template and not tokenizer.chat_template:
        raise AdapterError(f"{args.model} has no chat template. Evaluate it without one.")
    try:
        found: Any = simple_evaluate(
            HFLM(model, tokenizer=tokenizer, batch_size=args.batch_size),
            tasks=tasks,
            task_manager=manager,
            num_fewshot=args.num_fewshot,
            limit=args.limit,
            apply_chat_template=args.apply_chat_template,
            bootstrap_iters=0,
            log_samples=False,
        )
    except OSError as error:
        raise AdapterError(
            f"A task's data cannot be fetched: {error} For MMLU or C-Eval, pass --task-data-path."
        ) from error
    counts = {task: each["effective"] for task, each in found["n-samples"].items()}
    rows = [
        {
            "task": task,
            "metric": metric.removesuffix(",none"),
            "value": value,
            "samples": counts.get(task, ""),
        }
        for task, scores in found["results"].items()
        for metric, value in scores.items()
        if "," in metric and "_stderr" not in metric
    ]
    for name in names if args.task_data_path else ():
        own = [row for row in rows if row["task"].startswith(f"{name}_")]
        total = sum(row["samples"] for row in own)
        mean = sum(row["value"] * row["samples"] for row in own) / total
        rows.append({"task": name, "metric": "acc", "value": mean, "samples": total})
    return rows
