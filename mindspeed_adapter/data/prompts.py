"""The values of `--prompt-type`, as chat templates."""

NO_TOOLS = """
{%- if tools or messages | selectattr("tool_calls", "defined") | list -%}
{{ raise_exception("this --prompt-type has no tool calls. Remove it, to use the tokenizer's own") }}
{%- endif -%}
"""
LLAMA3 = r"""
{{- bos_token -}}
{%- for m in messages -%}
{{ "<|start_header_id|>" + m.role + "<|end_header_id|>\n\n" + m.content + "<|eot_id|>" }}
{%- endfor -%}
{{ "<|start_header_id|>assistant<|end_header_id|>\n\n" if add_generation_prompt }}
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
DEEPSEEK3 = r"""
{{- bos_token -}}
{%- for m in messages -%}
{%- if m.role in ("system", "assistant") -%}
{{ m.content }}{{ eos_token if m.role == "assistant" }}
{%- else -%}
{{ "<\uff5cUser\uff5c>" + m.content + "<\uff5cAssistant\uff5c>" }}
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

PROMPT_TYPES = {
    "llama3": NO_TOOLS + LLAMA3,
    "llama2": NO_TOOLS + LLAMA2,
    "qwen": '{% set default_system, thinks = "You are a helpful assistant.", false %}' + QWEN,
    "qwen3": '{% set default_system, thinks = "", true %}' + QWEN,
    "deepseek3": NO_TOOLS + DEEPSEEK3,
}
