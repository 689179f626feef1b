"""MindSpeed-LLM's inference.py: `torchrun ... -m mindspeed_adapter.inference FLAGS`."""

from argparse import ArgumentParser, Namespace

from mindspeed_adapter.cli.scripts import parse_launch, run_script
from mindspeed_adapter.errors import AdapterError

GREEDY, BEAMS = {"temperature": 0}, {"num_beams": 2}
TASKS = {"greedy": GREEDY, "do_sample": {}, "beam_search": GREEDY | BEAMS}
TASKS |= {"beam_search_with_sampling": BEAMS, "chat": {}}


def main() -> None:
    from mindspeed_adapter.cli import chat, generate
    from mindspeed_adapter.hf import running

    parser = ArgumentParser(description=__doc__, allow_abbrev=False)
    generate.add_sampling_arguments(parser)
    chat.add_history_argument(parser)
    add = parser.add_argument
    add("--task", nargs="+", choices=TASKS, default=list(TASKS), help="default: all")
    add("--prompt", default="What is a language model?", help="for the tasks other than chat")
    add("--hf-chat-template", action="store_true", help="use the tokenizer's template")
    add("--add-eos-token", nargs="+", default=[], help="further tokens that end a reply")
    add("--use-kv-cache", action="store_true", help="no effect: there is always one")
    add("--max-length", type=int, help="no effect: --max-new-tokens limits a reply")
    parser.set_defaults(max_new_tokens=128, temperature=0.7, top_p=0.95, top_k=50, history_turns=3)
    args = parse_launch(parser)
    args.no_chat_template = not (args.hf_chat_template or args.prompt_type)
    model, tokenizer = running.load(args)
    if unknown := set(args.add_eos_token) - tokenizer.get_vocab().keys():
        raise AdapterError(f"--add-eos-token {min(unknown)} is no token of the tokenizer.")
    ends = model.generation_config.eos_token_id
    ends = [tokenizer.eos_token_id, *(ends if isinstance(ends, list) else [ends])]
    ends += tokenizer.convert_tokens_to_ids(args.add_eos_token)
    model.generation_config.eos_token_id = [end for end in ends if end is not None] or None
    for task in args.task:
        if task == "chat":
            chat.talk(model, tokenizer, args)
            continue
        messages, own = [{"role": "user", "content": args.prompt}], vars(args) | TASKS[task]
        print(f"{task}: {generate.reply(model, tokenizer, messages, Namespace(**own))}")


if __name__ == "__main__":
    run_script(main)
