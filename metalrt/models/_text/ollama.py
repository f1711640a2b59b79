"""Chat templates for Ollama's Gemma and gpt-oss, since Ollama keeps its own outside the file."""

from collections.abc import Mapping

_TURNS = r"""
{%- for message in messages if message.role == 'tool' or message.tool_calls %}
    {{- raise_exception('this file is from Ollama, which leaves out the template for tools') }}
{%- endfor %}
{%- set first = messages[:1] | selectattr('role', 'in', ['system', 'developer']) | list %}
{%- set turns, roles = messages[first | length:], {'assistant': 'model'} %}"""
_GEMMA3 = r"""
{{- bos_token }}
{%- for turn in turns %}
    {{- '<start_of_turn>' + roles.get(turn.role, turn.role) + '\n' }}
    {{- first[0].content + '\n\n' if first and loop.first }}
    {{- turn.content | trim + '<end_of_turn>\n' }}
{%- endfor %}
{{- '<start_of_turn>model\n' if add_generation_prompt }}"""
_GEMMA4 = r"""
{{- bos_token }}
{%- if first or enable_thinking %}
    {{- '<|turn>system\n' }}{{ '<|think|>\n' if enable_thinking }}
    {{- first[0].content | trim if first }}{{ '<turn|>\n' }}
{%- endif %}
{%- for turn in turns %}
    {{- '<|turn>' + roles.get(turn.role, turn.role) + '\n' + turn.content | trim + '<turn|>\n' }}
{%- endfor %}
{{- '<|turn>model\n' if add_generation_prompt }}"""
_NO_THOUGHT = (
    r"{{ '<|channel>thought\n<channel|>' if add_generation_prompt and not enable_thinking }}"
)
# The harmony format, with the system message that gpt-oss was trained on.
_HARMONY = r"""
{{- '<|start|>system<|message|>You are ChatGPT, a large language model trained by OpenAI.\n' }}
{{- 'Knowledge cutoff: 2024-06\nCurrent date: ' + strftime_now('%Y-%m-%d') }}
{{- '\n\nReasoning: ' + reasoning_effort | default('medium') + '\n\n# Valid channels: ' }}
{{- 'analysis, commentary, final. Channel must be included for every message.<|end|>' }}
{%- for rules in first if rules.content %}
    {{- '<|start|>developer<|message|># Instructions\n\n' + rules.content + '\n\n<|end|>' }}
{%- endfor %}
{%- for turn in turns %}
    {%- set answer, last = turn.role == 'assistant', loop.last and not add_generation_prompt %}
    {%- if answer and last and turn.thinking %}
        {{- '<|start|>assistant<|channel|>analysis<|message|>' + turn.thinking + '<|end|>' }}
    {%- endif %}
    {{- '<|start|>' + turn.role }}{{ '<|channel|>final' if answer }}
    {{- '<|message|>' + turn.content + ('<|return|>' if answer and last else '<|end|>') }}
{%- endfor %}
{{- '<|start|>assistant' if add_generation_prompt }}"""


def template(metadata: Mapping[str, object]) -> dict[str, str]:
    """Nothing for a file from llama.cpp's converter, which lacks one only if the model does."""
    architecture = metadata.get("general.architecture")
    if architecture == "gemma3" and "tokenizer.ggml.add_space_prefix" not in metadata:
        return {"default": _TURNS + _GEMMA3} if metadata["tokenizer.ggml.model"] == "llama" else {}
    if architecture == "gemma4" and metadata["tokenizer.ggml.model"] == "llama":
        small = metadata.get("gemma4.embedding_length_per_layer_input")  # E2B or E4B
        return {"default": _TURNS + _GEMMA4 + ("" if small else _NO_THOUGHT)}
    return {"default": _TURNS + _HARMONY} if architecture == "gptoss" else {}
