"""Data is trained as it says: each column and key is used, named as unused, or refused."""

import json
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer

from mindspeed_adapter.data import conversations, turns
from mindspeed_adapter.data.chat import Chat
from mindspeed_adapter.data.instructions import _encode, marked
from mindspeed_adapter.data.rows import Row
from mindspeed_adapter.errors import AdapterError
from tests.tuning.data import write

END = "<|im_end|>"
CALL = {"name": "add", "arguments": {"a": 1}}
CALLED = f"<tool_call>\n{json.dumps(CALL)}\n</tool_call>"
# As Qwen3-Thinking's, its prompt opens the thought.
OPENING = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.role == 'assistant' and loop.last %}{% set parts = m.content.split('</think>') %}"
    "<think>\n{{ parts[0].split('<think>')[-1].strip() if parts[1:] }}\n</think>\n\n"
    "{{ parts[-1].lstrip() }}{% else %}{{ m.content }}{% endif %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n<think>\n{% endif %}"
)


def say(role, content, **more):
    return {"role": role, "content": content} | more


Q, A, B = say("user", "Q"), say("assistant", "A"), say("assistant", "B")
ALPACA = {"instruction": "Q", "output": "A"}


def chat_of(*messages, **columns):
    return {"messages": list(messages)} | columns


@pytest.fixture(scope="module")
def chats(model):
    tokenizer = AutoTokenizer.from_pretrained(model)
    thinking = {flag: Chat(tokenizer, "qwen3", flag) for flag in (True, False, None)}
    return thinking | {"qwen": Chat(tokenizer, "qwen", None), "own": Chat(tokenizer, None, None)}


def read(chat, row, **keys):
    """The sample with what is trained in ⟦ ⟧, its trained spans, and what is named as unused."""
    unused, row = set(), Row("row 1", row)
    handler = conversations.choose_handler(row, keys)
    (sample,) = conversations.conversations([row], handler, keys, unused)
    encoded = _encode(chat, sample)
    text = marked(chat.tokenizer, encoded.ids, encoded.trained)
    spans = [part.partition("⟧")[0] for part in text.split("⟦")[1:]]
    return text, spans, " ".join(sorted({*unused, *encoded.left_out}))


@pytest.mark.parametrize(
    "mark", [{"loss": False}, {"loss_weight": 0.0}, {"weight": "0"}, {"train": "False"}]
)
def test_an_answer_that_is_marked_is_not_trained(chats, mark):
    assert read(chats["qwen"], chat_of(Q | mark, A | mark, Q, B))[1:] == ([f"B{END}"], "")
    assert read(chats["qwen"], ALPACA | mark)[1:] == ([], "")


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (chat_of(Q, A, label=False), "label: It marks a bad answer"),
        (ALPACA | {"kto_tag": 0}, "kto_tag: It marks a bad answer"),
        (chat_of(Q, A, Q, chosen=A, rejected=B), "chosen: .* make them the output or the last"),
        ({"instruction": "Q", "chosen": "A", "rejected": "B"}, "preference pairs with --stage dpo"),
        (chat_of(Q, A, rejected_response="B"), "preference pairs"),
        (chat_of(Q, A, Q, response="B"), "response: It must be the conversation's last turn"),
        (chat_of(Q, A, Images=["a.png"]), "images: Only text"),
        (chat_of(Q | {"images": ["a.png"]}, A), "turn 1: it has images"),
        (chat_of(say("user", [{"type": "image", "text": "Q"}]), A), "a part must be text"),
        (chat_of(Q, A, enable_thinking=False), "--enable-thinking holds for all rows"),
        (chat_of(Q, A | {"weight": 0.5}), "turn 2: weight is 0.5"),
        (chat_of(Q, A | {"weight": 1, "loss": False}), "another that it is not"),
        (chat_of(Q | {"train": True}, A), "turn 1: only an answer is trained"),
        (chat_of(Q, say("assistant", [{"text": "A", "loss": False}])), "Mark its whole turn"),
        (chat_of(Q, A | {"loss": 0}, say("tool_call", CALL)), "Train both, or neither"),
        (ALPACA | {"tools": [1]}, "a tool must be an object"),
    ],
)
def test_what_cannot_be_followed_is_refused(chats, row, cause):
    with pytest.raises(AdapterError, match=f"row 1: .*{cause}"):
        read(chats["qwen"], row)


def test_a_refused_column_may_be_empty_or_left_out(chats):
    row = chat_of(Q, A, images=[], label=True, rejected="B")
    names = "the column 'images' the column 'label' the column 'rejected'"
    assert read(chats["qwen"], row, rejected=None)[1:] == ([f"A{END}"], names)
    pair = {"instruction": "Q", "chosen": "A", "rejected": "B"}
    assert read(chats["qwen"], pair, response="chosen")[1:] == (
        [f"A{END}"],
        "the column 'rejected'",
    )


def test_other_names_of_alpacas_columns(chats):
    row = ALPACA | {"context": "C", "system_prompt": "S"}
    same = chat_of(say("system", "S"), say("user", "Q\nC"), A)
    assert read(chats["qwen"], row) == read(chats["qwen"], same)


RESULT = say("tool", "2")
TOOLS = [{"type": "function", "function": {"name": "add"}}]
STANDARD = A | {"reasoning_content": "why", "tool_calls": [{"function": CALL}]}
PARTS = {"reasoning": "why", "text": "A", "tool_call": json.dumps(CALL)}


@pytest.mark.parametrize(
    "spelled",
    [
        [say("assistant", [{"type": kind, "value": x} for kind, x in PARTS.items()]), RESULT],
        [say("chatgpt", "A", reasoning="why"), say("function_call", CALL), say("observation", "2")],
        [A | {"thinking": "why"}, say("tool_call", json.dumps(CALL)), say("tool_response", "2")],
        [
            A | {"reasoning": "why", "function_call": {"name": "add", "parameters": {"a": 1}}},
            RESULT,
        ],
    ],
)
def test_spellings_of_one_turn_with_text_and_a_call(chats, spelled):
    row = chat_of(say("developer", "S"), say("Human", "Q"), *spelled, B, tools=[{"name": "add"}])
    text, spans, unused = read(chats[None], row)
    assert (
        text
        == read(chats[None], chat_of(say("system", "S"), Q, STANDARD, RESULT, B, tools=TOOLS))[0]
    )
    assert json.dumps(TOOLS[0]) in text and not unused
    assert spans == [f"<think>\nwhy\n</think>\n\nA\n{CALLED}{END}", f"B{END}"]


def test_results_take_the_order_of_their_calls(chats):
    calls = A | {"tool_calls": [{"id": name, "function": CALL} for name in "xy"]}
    results = [say("tool", f"of {name}", tool_call_id=name) for name in "yx"]
    text = read(chats["qwen"], chat_of(Q, calls, *results, B))[0]
    assert text.index("of x") < text.index("of y")


def test_a_template_that_drops_a_result_is_refused(model):
    tokenizer = AutoTokenizer.from_pretrained(model)
    tokenizer.chat_template = tokenizer.chat_template.replace(
        "in messages", "in messages if m.role != 'tool'"
    )
    with pytest.raises(AdapterError, match="leaves out a tool's result"):
        read(Chat(tokenizer, None, None), chat_of(Q, A, RESULT, B))


def test_a_typed_empty_thought_is_trained_from_where_the_prompt_ends(model, chats):
    tokenizer = AutoTokenizer.from_pretrained(model)
    tokenizer.chat_template = OPENING
    row = ALPACA | {"output": "<think>\n\n</think>\n\nA"}
    (span,) = read(Chat(tokenizer, None, None), row)[1]
    assert span.lstrip("\n") == f"</think>\n\nA{END}"
    assert read(chats[None], row)[1] == [f"<think>\n\n</think>\n\nA{END}"]
    assert read(chats[False], row)[1] == read(chats[None], ALPACA)[1] == [f"A{END}"]


def test_earlier_reasoning_is_kept_or_counted(chats, run, tmp_path, capsys):
    row = chat_of(Q, A | {"reasoning_content": "x"}, Q, B | {"reasoning_content": "y"})
    kept = [f"<think>\nx\n</think>\n\nA{END}", f"<think>\ny\n</think>\n\nB{END}"]
    assert read(chats[True], row)[1:] == (kept, "")
    assert run(write(tmp_path / "a.jsonl", [row] * 3), "--prompt-type qwen3") == 0
    report = capsys.readouterr().out
    assert "3 answers lose their reasoning" in report and "--enable-thinking true keeps" in report


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet", "a.csv"])
def test_other_columns_of_plain_text_are_named(run, tmp_path, capsys, name):
    assert run(write(tmp_path / name, [{"text": "T", "url": "u"}])) == 0
    assert "Not used: the column 'url'." in capsys.readouterr().out


NAMES = [*turns.WEIGHTS, *turns.REASONING, *conversations.REFUSED, *conversations.ANSWERS]
NAMES += ["name", "system", "System_Prompt", "context", "history", "tools", "label", "id", "lang"]


@settings(max_examples=200)
@given(st.sampled_from(NAMES), st.sampled_from(["ZZ", False, 0, 2]), st.sampled_from(range(4)))
def test_nothing_is_passed_over(chats, name, value, place):
    """Whatever is added to a row changes its sample, or is named, or is refused."""
    more = {name: value}
    rows = [ALPACA | more, chat_of(Q, A) | more, chat_of(Q, A | more), chat_of(Q | more, A)]
    is_true_already = place == 3 and name in turns.WEIGHTS and not value
    with suppress(AdapterError):
        text, _, unused = read(chats["own"], rows[place])
        assert text != read(chats["own"], ALPACA)[0] or name in unused or is_true_already


WORDS = st.sampled_from(
    [
        *NAMES,
        "role",
        "content",
        "from",
        "value",
        "type",
        "text",
        "tool_calls",
        "function",
        "arguments",
    ]
)
LEAVES = st.sampled_from(
    [None, 0, 1.5, True, "", "[", "{}", "user", "gpt", "tool", "tool_call", "Q"]
)
VALUES = st.recursive(
    LEAVES, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=3)
)
EDITS = st.dictionaries(WORDS, VALUES, max_size=2)


@settings(max_examples=300)
@given(EDITS, EDITS, EDITS, st.booleans())
def test_any_row_is_read_or_refused_by_its_place(chats, columns, question, answer, is_alpaca):
    row = ALPACA if is_alpaca else chat_of(Q | question, A | answer, B)
    try:
        read(chats[True], row | columns)
    except AdapterError as error:
        assert str(error).startswith("row 1: ")
