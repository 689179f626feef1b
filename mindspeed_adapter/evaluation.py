"""MindSpeed-LLM's evaluation.py: `torchrun ... -m mindspeed_adapter.evaluation FLAGS`."""

from argparse import ArgumentParser

from mindspeed_adapter.cli.scripts import parse_launch, run_script
from mindspeed_adapter.data.options import RAW_FLAGS
from mindspeed_adapter.data.prompts import PROMPT_TYPES
from mindspeed_adapter.errors import AdapterError
from mindspeed_adapter.messages import logger

NO_EFFECT = (
    "--broadcast",
    "--alternative-prompt",
    "--max-new-tokens",
    "--eval-language",
    "--use-kv-cache",
)


def main() -> None:
    from mindspeed_adapter.cli import evaluate

    parser = ArgumentParser(description=__doc__, allow_abbrev=False)
    evaluate.add_task_arguments(parser)
    add = parser.add_argument
    add("--no-chat-template", dest="apply_chat_template", action="store_false")
    add("--prompt-type", **RAW_FLAGS["--prompt-type"][1])
    add("--chain-of-thought", action="store_true", help="refused")
    for flag in NO_EFFECT:
        add(flag, nargs="*", help="no effect")
    args = parse_launch(parser)
    if args.chain_of_thought:
        raise AdapterError(
            "--chain-of-thought needs a task of the harness, such as mmlu_flan_cot_zeroshot."
        )
    args.tasks = ["mmlu" if name == "mmlu_ppl" else name for name in args.tasks]
    args.template = PROMPT_TYPES.get(args.prompt_type)
    logger.warning("an answer is the likeliest of the four letters, so no text is generated.")
    evaluate.run(args)


if __name__ == "__main__":
    run_script(main)
