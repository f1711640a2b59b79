"""Chat templates for Ollama's files of Gemma, since Ollama keeps its own outside the GGUF file."""

from collections.abc import Mapping

_TURNS = r"""
{%- for message in messages if message.role == 'tool' or message.tool_calls %}
    {{- raise_exception('this file is from Ollama, which leaves out the template for tools') }}
{%- endfor %}
{%- set first = messages[:1] | selectattr('role', 'in', ['system', 'developer']) | list %}
{%- set turns, roles = messages[first | length:], {'assistant': 'model'} %}
{{- bos_token }}"""
_GEMMA3 = r"""
{%- for turn in turns %}
    {{- '<start_of_turn>' + roles.get(turn.role, turn.role) + '\n' }}
    {{- first[0].content + '\n\n' if first and loop.first }}
    {{- turn.content | trim + '<end_of_turn>\n' }}
{%- endfor %}
{{- '<start_of_turn>model\n' if add_generation_prompt }}"""
_GEMMA4 = r"""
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


def template(metadata: Mapping[str, object]) -> dict[str, str]:
    """Nothing for a file from llama.cpp's converter, which lacks one only if the model does."""
    architecture = metadata.get("general.architecture")
    if architecture == "gemma3" and "tokenizer.ggml.add_space_prefix" not in metadata:
        return {"default": _TURNS + _GEMMA3} if metadata["tokenizer.ggml.model"] == "llama" else {}
    if architecture == "gemma4" and metadata["tokenizer.ggml.model"] == "llama":
        small = metadata.get("gemma4.embedding_length_per_layer_input")  # E2B or E4B
        return {"default": _TURNS + _GEMMA4 + ("" if small else _NO_THOUGHT)}
    return {}
