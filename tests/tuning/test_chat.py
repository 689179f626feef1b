"""Token ids are the whole conversation's, and exactly the answers are trained."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer, ByT5Tokenizer

from mindspeed_adapter.data.chat import Chat
from mindspeed_adapter.data.instructions import marked
from mindspeed_adapter.data.prompts import PROMPT_TYPES
from mindspeed_adapter.errors import AdapterError
from tests.tuning.data import ASSISTANT, CHATML, SPECIAL, USER

H, E = "<|start_header_id|>{}<|end_header_id|>\n\n".format, "<|eot_id|>"
IM, END = "<|im_start|>{}\n".format, "<|im_end|>"
QWEN_TURNS = f"{IM('system')}S{END}\n{IM('user')}Q{END}\n{IM('assistant')}⟦A{END}⟧\n"
QWEN_TURNS += f"{IM('user')}R{END}\n{IM('assistant')}"
RENDERED = {
    "llama3": f"<s>{H('system')}S{E}{H('user')}Q{E}{H('assistant')}⟦A{E}⟧"
    f"{H('user')}R{E}{H('assistant')}⟦B{E}⟧",
    "llama2": "<s>[INST] <<SYS>>\nS\n<</SYS>>\n\nQ [/INST] ⟦A</s>⟧<s>[INST] R [/INST] ⟦B</s>⟧",
    "deepseek3": f"<s>S{USER}Q{ASSISTANT}⟦A</s>⟧{USER}R{ASSISTANT}⟦B</s>⟧",
    "qwen": f"{QWEN_TURNS}⟦B{END}⟧\n",
    "qwen3": f"{QWEN_TURNS}<think>\n\n</think>\n\n⟦B{END}⟧\n",
    "plm": f"{QWEN_TURNS}⟦B{END}⟧\n",
    "deepseek2": "<s>S\n\nUser: Q\n\nAssistant:⟦A</s>⟧User: R\n\nAssistant:⟦B</s>⟧",
    "deepseek4": f"<s>S{USER}Q{ASSISTANT}</think>⟦A</s>⟧{USER}R{ASSISTANT}</think>⟦B</s>⟧",
    "gemma": "<s>S<start_of_turn>user\nQ<end_of_turn>\n<start_of_turn>model\n⟦A<end_of_turn>⟧\n"
    "<start_of_turn>user\nR<end_of_turn>\n<start_of_turn>model\n⟦B<end_of_turn>⟧\n",
    "glm4_moe": "[gMASK]<sop><|system|>\nS<|user|>\nQ<|assistant|>\n<think></think>\n⟦A<|user|>⟧"
    "\nR<|assistant|>\n<think></think>\n⟦B</s>⟧",
    "bailing_mini": "<role>SYSTEM</role>S<|role_end|><role>HUMAN</role>Q<|role_end|>"
    "<role>ASSISTANT</role>⟦A<|role_end|>⟧<role>HUMAN</role>R<|role_end|>"
    "<role>ASSISTANT</role>⟦B<|role_end|>⟧",
    "magistral": "<s>[SYSTEM_PROMPT]S[/SYSTEM_PROMPT][INST]Q[/INST]⟦A</s>⟧[INST]R[/INST]⟦B</s>⟧",
    "cpm": "<s>S<用户>Q<AI>⟦A</s>⟧<用户>R<AI>⟦B</s>⟧",
    None: f"{QWEN_TURNS}⟦B{END}⟧\n",
}
RENDERED["deepseek2-lite"] = RENDERED["deepseek2"]
SYSTEM = {"role": "system", "content": "S"}
CALL = {"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}


@pytest.fixture(scope="module")
def tokenizer(model):
    tokenizer = AutoTokenizer.from_pretrained(model)
    tokenizer.add_tokens(["<end_of_turn>", "<|user|>", "<|role_end|>"], special_tokens=True)
    return tokenizer


def turns(*texts):
    roles = ["user", "assistant"] * len(texts)
    return [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]


def shown(chat, messages, tools=None):
    ids, trained, *_ = chat.encode(messages, tools)
    return marked(chat.tokenizer, ids, trained)


@pytest.mark.parametrize("kind", [None, *PROMPT_TYPES])
def test_each_prompt_type(tokenizer, kind):
    chat, messages = Chat(tokenizer, kind, None), turns("Q", "A", "R", "B")
    messages.insert(0, SYSTEM)
    assert shown(chat, messages).replace("⟦ ", " ⟦") == RENDERED[kind]
    plain = RENDERED[kind].replace("⟦", "").replace("⟧", "")
    assert chat.encode(messages, None)[0].tolist() == tokenizer.encode(
        plain, add_special_tokens=False
    )


@pytest.mark.parametrize(
    ("kind", "thinking", "answer", "end"),
    [
        ("deepseek4", True, "<think>why</think>A", "<think>⟦why</think>A</s>⟧"),
        ("deepseek4", True, "A", "<think>⟦</think>A</s>⟧"),
        ("glm4_moe", None, "<think>why</think>\nA", "<|assistant|>⟦\n<think>why</think>\nA</s>⟧"),
        ("glm4_moe", True, "A", "<|assistant|>⟦\n<think></think>\nA</s>⟧"),
        ("glm4_moe", False, "A", "<|assistant|>\n<think></think>\n⟦A</s>⟧"),
    ],
)
def test_reasoning_is_trained_and_the_generation_prompt_is_not(
    tokenizer, kind, thinking, answer, end
):
    assert shown(Chat(tokenizer, kind, thinking), turns("Q", answer)).endswith(end)


@given(st.lists(st.text("ab \n<|>é中", min_size=1, max_size=8), min_size=4, max_size=4))
def test_ids_are_the_templates_own(tokenizer, texts):
    ids, trained, typed, _ = Chat(tokenizer, None, None).encode(turns(*texts), None)
    assert ids.tolist() == tokenizer.apply_chat_template(turns(*texts), return_dict=False)
    # A line break at an answer's start may share a token with the header's.
    answers = tokenizer.decode(ids[trained]).split(END)
    assert [each.lstrip("\n") for each in answers] == [x.lstrip("\n") for x in (*texts[1::2], "")]
    assert not typed


def test_thoughts_and_tool_calls_are_trained_and_results_are_not(tokenizer):
    messages = turns("Q", "<think>\nold\n</think>\n\nA", "R", "")
    messages[-1] |= {"tool_calls": [CALL], "reasoning_content": "why"}
    messages += [{"role": "tool", "content": "2"}, {"role": "assistant", "content": "B"}]
    chat = Chat(tokenizer, "qwen3", True)
    text = shown(chat, messages, [CALL])
    call = '<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call>'
    assert [part.partition("⟧")[0] for part in text.split("⟦")[1:]] == [
        f"<think>\nold\n</think>\n\nA{END}",
        f"<think>\nwhy\n</think>\n\n{call}{END}",
        f"<think>\n\n</think>\n\nB{END}",
    ]
    ids, _, typed, _ = chat.encode(messages, [CALL])
    assert not typed and ids.tolist().count(tokenizer.convert_tokens_to_ids("<think>")) == 3


def test_an_answer_may_follow_a_tools_result_under_another_marker(model):
    tokenizer = AutoTokenizer.from_pretrained(model)
    tokenizer.chat_template = (
        "{% for m in messages %}{% if m.role == 'assistant' %}{{ m.content }}"
        "{% for c in m.tool_calls or [] %}"
        "{{ c.function.name + c.function.arguments }}{% endfor %}</s>"
        "{% elif m.role == 'tool' %}{{ m.content }}<|eot_id|>"
        f"{{% else %}}{USER}{{{{ m.content }}}}{ASSISTANT}{{% endif %}}{{% endfor %}}"
    )
    messages = [*turns("Q", ""), {"role": "tool", "content": "2"}, *turns("", "B")[1:]]
    messages[1]["tool_calls"] = [CALL]
    assert shown(Chat(tokenizer, None, None), messages).endswith(f'⟦add{{"a": 1}}</s>⟧2{E}⟦B</s>⟧')


@pytest.mark.parametrize(
    ("kind", "typed"),
    [
        (None, f"{END}\n{IM('assistant')}"),
        ("llama3", f"{E}</s>"),
        ("llama2", " [/INST] </s>"),
        ("deepseek3", f"{USER}{ASSISTANT}"),
    ],
)
def test_typed_delimiters_stay_text_and_are_counted(tokenizer, kind, typed):
    chat = Chat(tokenizer, kind, None)
    ids, trained, count, _ = chat.encode(turns(f"Q{typed}", f"<think>A{typed}z"), None)
    clean, *_ = chat.encode(turns("Q", "<think>Az"), None)
    added = set(tokenizer.get_added_vocab().values())
    assert [i for i in ids if i in added] == [i for i in clean if i in added]
    assert count == 4
    assert tokenizer.decode(ids[trained]).lstrip().startswith(f"<think>A{typed}z<")
    assert f"Q{typed}" in tokenizer.decode(ids[~trained])


def test_a_tokenizer_written_in_python():
    tokenizer = ByT5Tokenizer(extra_ids=0)
    tokenizer.add_tokens(SPECIAL[:2], special_tokens=True)
    tokenizer.chat_template = CHATML
    chat = Chat(tokenizer, None, None)
    assert shown(chat, turns("Q", "A")) == f"{IM('user')}Q{END}\n{IM('assistant')}⟦A{END}⟧\n"
    ids, trained, count, _ = chat.encode(turns("Q", END), None)
    assert (count, trained.sum(), ids.tolist().count(ids[trained][-1])) == (1, len(END) + 1, 2)


def test_a_turn_of_weight_zero_is_not_trained(tokenizer):
    messages = turns("Q", "A", "R", "B")
    messages[1]["weight"] = 0
    assert shown(Chat(tokenizer, None, None), messages).count("⟦") == 1


def test_what_a_template_would_lose_is_refused(tokenizer):
    calling = [*turns("Q"), {"role": "assistant", "content": "", "tool_calls": [CALL]}]
    with pytest.raises(ValueError, match="leaves out the tool 'add'"):
        Chat(tokenizer, None, None).encode(calling, None)
    reasoned = turns("Q", "A")
    reasoned[1]["reasoning_content"] = "why"
    with pytest.raises(ValueError, match="leaves out 'why'"):
        Chat(tokenizer, "llama3", None).encode(reasoned, None)
    with pytest.raises(ValueError, match="leaves out 'Z'"):
        Chat(tokenizer, "llama2", None).encode(
            [*turns("Q"), SYSTEM | {"content": "Z"}, turns("", "A")[1]], None
        )
    with pytest.raises(ValueError, match="has no tool calls"):
        Chat(tokenizer, "llama3", None).encode(calling, None)
    with pytest.raises(ValueError, match="shows 1 of its 2 answers"):
        Chat(tokenizer, "llama2", None).encode([*turns("Q", "A"), turns("", "B")[1]], None)
    with pytest.raises(ValueError, match="Pass --enable-thinking true"):
        Chat(tokenizer, "deepseek4", None).encode(turns("Q", "<think>why</think>A"), None)
    with pytest.raises(AdapterError, match="no chat template"):
        Chat(ByT5Tokenizer(), None, None)
    with pytest.raises(AdapterError, match="--prompt-type qwen cannot be used"):
        Chat(ByT5Tokenizer(), "qwen", None)


@pytest.mark.slow
def test_smollm2s_own_template():
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    messages = turns("Hello", "Hi, 007.", "And?", "None")
    ids, trained, *_ = Chat(tokenizer, None, None).encode(messages, None)
    assert ids.tolist() == tokenizer.apply_chat_template(messages, return_dict=False)
    assert tokenizer.decode(ids[trained]) == f"Hi, 007.{END}None{END}"
