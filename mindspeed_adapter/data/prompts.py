"""The values of `--prompt-type`, as chat templates."""

NO_TOOLS = """
{%- if tools or messages | selectattr("tool_calls", "defined") | list -%}
{{ raise_exception("this --prompt-type has no tool calls. Remove it, to use the tokenizer's own") }}
{%- endif -%}
"""
LLAMA2 = r"""
{%- for m in messages -%}
{%- if m.role == "assistant" -%}
{{ " " + m.content + eos_token }}
{%- elif m.role != "system" -%}
{{ bos_token + "[INST] " }}
{%- if loop.previtem and loop.previtem.role == "system" -%}
{{ "<<SYS>>\n" + loop.previtem.content + "\n<</SYS>>\n\n" }}
{%- endif -%}
{{ m.content + " [/INST]" }}
{%- endif -%}
{%- endfor -%}
"""
# Qwen3 keeps its reasoning only after the last question, and always has the markers at the end.
QWEN = r"""
{%- set system = messages[0].content if messages[0].role == "system" else default_system -%}
{%- if system or tools -%}
{{ "<|im_start|>system\n" + system }}
{%- if tools -%}
{{ "\n\n" if system }}{{ "# Tools\n\nYou may call one or more functions to assist with the user "
    "query.\n\nYou are provided with function signatures "
    "within <tools></tools> XML tags:\n<tools>" }}
{%- for tool in tools %}{{ "\n" }}{{ tool | tojson }}{% endfor -%}
{{ "\n</tools>\n\nFor each function call, return a json object with function name and arguments "
    "within <tool_call></tool_call> XML tags:\n<tool_call>\n"
    '{"name": <function-name>, "arguments": <args-json-object>}\n</tool_call>' }}
{%- endif -%}
{{ "<|im_end|>\n" }}
{%- endif -%}
{%- set last = namespace(question=-1) -%}
{%- for m in messages %}{% if m.role == "user" %}{% set last.question = loop.index %}{% endif %}
{%- endfor -%}
{%- for m in messages -%}
{%- if m.role == "assistant" -%}
{%- set parts = m.content.split("</think>") if thinks else [m.content] -%}
{%- set answer = parts[-1].lstrip("\n") if parts[1:] else m.content -%}
{%- set thought = m.reasoning_content or (parts[0].split("<think>")[-1] if parts[1:] else "") -%}
{{ "<|im_start|>assistant\n" }}
{%- if thinks and loop.index > last.question and (loop.last or thought.strip()) -%}
{{ "<think>\n" + thought.strip("\n") + "\n</think>\n\n" }}
{%- endif -%}
{{ answer }}
{%- for call in m.tool_calls or [] -%}
{{ "\n" if answer or not loop.first }}{{ "<tool_call>\n" }}{{ call.function | tojson }}
{{- "\n</tool_call>" }}
{%- endfor -%}
{{ "<|im_end|>\n" }}
{%- elif m.role == "tool" -%}
{{ "<|im_start|>user" if loop.first or loop.previtem.role != "tool" }}
{{- "\n<tool_response>\n" + m.content + "\n</tool_response>" }}
{{- "<|im_end|>\n" if loop.last or loop.nextitem.role != "tool" }}
{%- elif not (loop.first and m.role == "system") -%}
{{ "<|im_start|>" + m.role + "\n" + m.content + "<|im_end|>\n" }}
{%- endif -%}
{%- endfor -%}
{{ "<|im_start|>assistant\n" if add_generation_prompt }}
{{- "<think>\n\n</think>\n\n" if add_generation_prompt and thinks and enable_thinking is false }}
"""
USER, ASSISTANT = "<\uff5cUser\uff5c>", "<\uff5cAssistant\uff5c>"
IS_REASONED = '"</think>" in m.content'
DEEPSEEK4 = f"""
{{%- if enable_thinking -%}}
{{{{ m.content.removeprefix("<think>") if {IS_REASONED} else "</think>" + m.content }}}}
{{%- elif {IS_REASONED} -%}}
{{{{ raise_exception("an answer has reasoning. Pass --enable-thinking true") }}}}
{{%- else %}}{{{{ m.content }}}}{{% endif %}}"""


def _turns(start: str, system: str, user: str, header: str, answer: str, prompt: str = "") -> str:
    """A template in which `{}` is a turn's text. `prompt` follows the header in generation."""
    template = (
        f"{NO_TOOLS}{start}{{% for m in messages %}}{{% if m.role == 'system' %}}{system}"
        f"{{% elif m.role == 'assistant' %}}{header}{answer}{{% else %}}{user}{{% endif %}}"
        f"{{% endfor %}}{{% if add_generation_prompt %}}{header}{prompt}{{% endif %}}"
    )
    # Jinja would drop a line break that follows a block.
    return template.replace("{}", "{{ m.content }}").replace("%}\n\n", "%}{{ '\n\n' }}")


BOS, ENDED = "{{ bos_token }}", "{}{{ eos_token }}"
_LLAMA3 = "<|start_header_id|>{}<|end_header_id|>\n\n".format
_LLAMA3_TURN = _LLAMA3("{{ m.role }}") + "{}<|eot_id|>"
_QWEN2 = '{% set default_system, thinks = "You are a helpful assistant.", false %}' + QWEN
_DEEPSEEK2 = _turns(BOS, "{}\n\n", "User: {}", "\n\nAssistant:", ENDED)
PROMPT_TYPES = {
    "llama3": _turns(BOS, _LLAMA3_TURN, _LLAMA3_TURN, _LLAMA3("assistant"), "{}<|eot_id|>"),
    "llama2": NO_TOOLS + LLAMA2,
    "qwen": _QWEN2,
    "qwen3": '{% set default_system, thinks = "", true %}' + QWEN,
    "plm": _QWEN2,
    "deepseek2": _DEEPSEEK2,
    "deepseek2-lite": _DEEPSEEK2,
    "deepseek3": _turns(BOS, "{}", USER + "{}" + ASSISTANT, "", ENDED),
    "deepseek4": _turns(
        BOS,
        "{}",
        USER + "{}",
        ASSISTANT + "{{ '<think>' if enable_thinking else '</think>' }}",
        DEEPSEEK4 + "{{ eos_token }}",
    ),
    "gemma": _turns(
        BOS,
        "{}",
        "<start_of_turn>user\n{}<end_of_turn>\n",
        "<start_of_turn>model\n",
        "{}<end_of_turn>\n",
    ),
    # An answer ends where the next question starts.
    "glm4_moe": _turns(
        "[gMASK]<sop>",
        "<|system|>\n{}",
        "<|user|>\n{}",
        "<|assistant|>",
        f"{{{{ '\n' if {IS_REASONED} else '\n<think></think>\n' }}}}"
        "{}{{ eos_token if loop.last }}",
        "{{ '\n<think></think>' if enable_thinking is false }}",
    ),
    "bailing_mini": _turns(
        "",
        "<role>SYSTEM</role>{}<|role_end|>",
        "<role>HUMAN</role>{}<|role_end|>",
        "<role>ASSISTANT</role>",
        "{}<|role_end|>",
    ),
    "magistral": _turns(BOS, "[SYSTEM_PROMPT]{}[/SYSTEM_PROMPT]", "[INST]{}[/INST]", "", ENDED),
    "cpm": _turns(BOS, "{}", "<用户>{}", "<AI>", ENDED),
}
