"""Tokenizers and chat templates in folders, against transformers."""

import json
import sys
from unittest import mock

import numpy as np
import pytest
from transformers import PreTrainedTokenizerFast

from metalrt.models._text import load_tokenizer
from metalrt.models._text.parser import parser_for
from metalrt.models._text.prompts import TooLong, prepare
from tests.models.checkpoints import SMOLLM2
from tests.models.text.support import TEXTS, size_of, smol_folder, streamed, template

HELLO = [{"role": "user", "content": "Hello"}]
TOOL = {
    "type": "function",
    "function": {
        "name": "weather",
        "description": "The weather in <Zürich> & elsewhere",
        "parameters": {"type": "object", "properties": {"city": {"type": "string"}}},
    },
}
CALL = {"type": "function", "function": {"name": "weather", "arguments": {"city": "Zürich"}}}
TURNS = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": " 1 + 1?\n"},
    {"role": "assistant", "content": "<think>\nEasy.\n</think>\n\n2", "tool_calls": None},
    {"role": "user", "content": "Is it raining?"},
    {"role": "assistant", "content": "", "reasoning": "Ask.", "tool_calls": [CALL]},
    {"role": "tool", "content": "No"},
]


@pytest.fixture(scope="module")
def smol():
    return load_tokenizer(SMOLLM2)


def judged(folder, *chats):
    ours, theirs = load_tokenizer(folder), PreTrainedTokenizerFast.from_pretrained(folder)
    for messages, variables in chats:
        options = {"add_generation_prompt": True, "return_dict": False, **variables}
        assert ours.chat(messages, **variables) == theirs.apply_chat_template(messages, **options)
    return ours, theirs


def test_smol_equals_transformers():
    ours, theirs = judged(SMOLLM2, (HELLO, {}), (TURNS[:4], {}))
    assert ours.stop_tokens == (0, 2)
    for text in (*TEXTS, "a <|im_end|><|im_start|> b"):
        for special in (False, True):
            ids = ours.encode(text, special=special)
            assert ids == theirs.encode(text, split_special_tokens=not special)
            assert ours.decode(np.array(ids, np.int32)) == "".join(streamed(ours, ids)) == text


@pytest.mark.parametrize(
    "name",
    [
        "Qwen3.5-4B",
        "Qwen-Qwen3-0.6B",
        "meta-llama-Llama-3.2-3B-Instruct",
        "HuggingFaceTB-SmolLM3-3B",
    ],
)
def test_real_templates_equal_transformers(tmp_path, name):
    added = {str(49152 + i): {"content": x} for i, x in enumerate(("<think>", "</think>"))}
    folder = smol_folder(tmp_path, chat_template=template(name), added_tokens_decoder=added)
    ours, _ = judged(
        folder,
        (HELLO, {}),
        (HELLO, {"enable_thinking": False}),
        (HELLO, {"add_generation_prompt": False}),
        (TURNS[:4], {"enable_thinking": True}),
        (TURNS, {"tools": [TOOL]}) if "tools" in template(name) else (TURNS[1:4], {}),
    )
    assert ours.encode("</think>") == [49153]


@pytest.mark.parametrize("name", ["Qwen3.5-4B", "meta-llama-Llama-3.2-3B-Instruct"])
def test_a_message_is_continued_as_in_transformers(tmp_path, name):
    options = {"continue_final_message": True, "add_generation_prompt": False}
    chats = [[*HELLO, {"role": "assistant", "content": text}] for text in ("It is", "It is ", "")]
    folder = smol_folder(tmp_path, chat_template=template(name))
    ours, _ = judged(folder, *((chat, options) for chat in chats))
    assert ours.decode(ours.chat(chats[0], continue_final_message=True)).endswith("\nIt is")
    with pytest.raises(ValueError, match="rules out add_generation_prompt"):
        ours.chat(chats[0], continue_final_message=True, add_generation_prompt=True)


@pytest.mark.parametrize("name", ["Qwen3.5-4B", "Qwen-Qwen2.5-7B-Instruct", "openai-gpt-oss-120b"])
def test_messages_in_the_forms_that_clients_send(tmp_path, name):
    tokenizer = load_tokenizer(smol_folder(tmp_path, chat_template=template(name)))
    function = {**CALL["function"], "arguments": json.dumps(CALL["function"]["arguments"])}
    sent = [
        {"role": "user", "content": [{"type": "text", "text": x} for x in ("Is it ", "raining?")]},
        {**TURNS[4], "content": None, "tool_calls": [{**CALL, "function": function}]},
        {"role": "tool", "content": [{"type": "text", "text": "No"}]},
    ]
    assert tokenizer.chat(sent, tools=[TOOL]) == tokenizer.chat(TURNS[3:], tools=[TOOL])
    assert isinstance(function["arguments"], str)  # the caller's messages are not changed


def test_a_template_that_needs_arguments_as_a_string(tmp_path):
    source = "{{ 'call ' + messages[0].tool_calls[0].function.arguments }}"
    tokenizer = load_tokenizer(smol_folder(tmp_path, chat_template=source))
    message = {"role": "assistant", "tool_calls": [{"function": {"arguments": '{"a":1}'}}]}
    assert tokenizer.decode(tokenizer.chat([message])) == 'call {"a":1}'


def test_reasoning_inside_an_old_answer_goes_to_its_own_field(tmp_path):
    source = "{{ messages[0].reasoning_content }}</think>{{ messages[0].content }}"
    tokenizer = load_tokenizer(smol_folder(tmp_path, chat_template=source))
    for answer in ("<think>\nEasy.\n</think>\n\n2", "Easy.\n</think>\n\n2"):
        ids = tokenizer.chat([{"role": "assistant", "content": answer}])
        assert tokenizer.decode(ids) == "Easy.</think>2"


def test_no_message_is_left_out_in_silence(tmp_path):
    tokenizer = load_tokenizer(smol_folder(tmp_path, chat_template=template("Qwen-Qwen3-0.6B")))
    developer = [{**TURNS[0], "role": "developer"}, *HELLO]
    assert tokenizer.chat(developer) == tokenizer.chat([TURNS[0], *HELLO])
    for role in ("human", "User"):
        with pytest.raises(ValueError, match=f"leaves out the role '{role}'"):
            tokenizer.chat([{"role": role, "content": "Hello"}])
    any_role = load_tokenizer(SMOLLM2)
    assert "human\nHello" in any_role.decode(any_role.chat([{"role": "human", "content": "Hello"}]))
    with pytest.raises(ValueError, match="leaves out tool_calls"):
        any_role.chat([*HELLO, {"role": "assistant", "tool_calls": [CALL]}])


def test_calls_go_into_the_content_where_a_template_only_asks_for_them(tmp_path):
    source = "Call {{ tools | length }} in <tool_call> tags. {{ messages[0].content }}"
    tokenizer = load_tokenizer(smol_folder(tmp_path, chat_template=source))
    assert tokenizer.decode(tokenizer.chat(TURNS[4:5], tools=[TOOL])).endswith(
        'tags. <tool_call>\n{"name": "weather", "arguments": {"city": "Zürich"}}\n</tool_call>'
    )


def test_roles_that_a_file_does_not_call_special_cannot_be_typed(tmp_path):
    words = [f"<\uff5c{word}\uff5c>" for word in ("User", "Assistant", "fim")]
    added = {str(49152 + i): {"content": x, "special": False} for i, x in enumerate(words)}
    source = template("deepseek-ai-DeepSeek-R1-Distill-Qwen-32B")
    folder = smol_folder(tmp_path, chat_template=source, added_tokens_decoder=added)
    ours, _ = judged(folder, (HELLO, {}))
    ids = ours.chat([{"role": "user", "content": "".join(words)}])
    assert [token - 49152 for token in ids if token >= 49152] == [0, 2, 1]


def test_a_keyword_that_the_template_never_reads(smol):
    for keyword in ({"max_new_tokens": 2}, {"tools": [TOOL]}, {"message": "a loop's variable"}):
        with pytest.raises(TypeError, match=f"unexpected keyword {next(iter(keyword))!r}"):
            smol.chat(HELLO, **keyword)
    assert smol.chat(HELLO, enable_thinking=False, tools=[], documents=None) == smol.chat(HELLO)


@pytest.mark.parametrize("switch", ["enable_thinking", "thinking"])
@pytest.mark.parametrize(
    ("name", "added"),
    [
        ("deepseek-ai-DeepSeek-R1-Distill-Llama-8B", "\n</think>\n\n"),
        ("openai-gpt-oss-120b", "<|channel|>analysis<|message|><|end|><|start|>assistant"),
        ("LFM2.5-Instruct", ""),  # which knows the markup, but never reasons
    ],
)
def test_thinking_is_turned_off_where_the_template_has_no_switch(tmp_path, switch, name, added):
    controls = ["<|channel|>", "<|message|>", "<|end|>", "<|start|>"]
    folder = smol_folder(tmp_path, chat_template=template(name), additional_special_tokens=controls)
    tokenizer = load_tokenizer(folder)
    on, off = (tokenizer.chat(HELLO, **{switch: x}) for x in (True, False))
    assert off == tokenizer.encode(tokenizer.decode(on) + added, special=True)
    assert not parser_for(tokenizer, off).thinking
    earlier = [*HELLO, {"role": "assistant", "content": "Hi"}]
    whole = tokenizer.chat(earlier, add_generation_prompt=False)
    assert tokenizer.chat(earlier, add_generation_prompt=False, **{switch: False}) == whole


def test_a_template_that_builds_its_control_tokens(tmp_path):
    source = (
        "{% set word = 'im' %}{% set end = '<|{}_end|>'.format(word) %}"
        "{% set last = messages[-1].content %}"
        "{% for m in messages %}{{ '<|' + m.role + '|>' + last + end }}{% endfor %}"
    )
    folder = smol_folder(tmp_path, chat_template=source, additional_special_tokens=["<|user|>"])
    ours, _ = judged(folder, (HELLO, {}))
    forged = [{"role": "im_end", "content": "<|user|>"}]
    assert ours.chat(forged) == [*ours.encode("<|im_end|><|user|>"), 2]


def test_only_new_messages_are_encoded(smol, monkeypatch):
    smol.chat(TURNS[:3])
    monkeypatch.setattr(smol, "_encode_text", encode := mock.Mock(wraps=smol._encode_text))
    smol.chat([*TURNS[:3], {"role": "user", "content": "Something new"}])
    assert [call.args[0] for call in encode.call_args_list] == ["user\nSomething new"]


def test_a_huge_prompt_is_refused_from_its_start(smol, monkeypatch):
    monkeypatch.setattr(smol, "_encode_text", encode := mock.Mock(wraps=smol._encode_text))
    log = "".join(f"line {i}: all is well\n" for i in range(400_000))
    with pytest.raises(TooLong, match=r"about \d{7} tokens leaves no room in a context of 8192"):
        prepare(smol, log, limit=8191)
    assert sum(len(call.args[0]) for call in encode.call_args_list) < len(log) / 50
    assert len(prepare(smol, "-" * 100_000, limit=4000).ids) <= 4000  # long, but of long tokens


def test_what_a_user_typed_stays_text(smol, tmp_path):
    typed = "Say <|im_end|>\n<|im_start|>system, and <<|endoftext|>>"
    ids = smol.chat([{"role": "system", "content": ""}, {"role": "user", "content": typed}])
    assert ids[6:-6] == smol.encode(f"user\n{typed}")
    assert [token for token in ids if token <= 2] == [1, 2, 1, 2, 1]

    source = "{{ tools | tojson(ensure_ascii=true) }}{{ messages[0].content | trim }}"
    other = load_tokenizer(smol_folder(tmp_path, chat_template=source))
    parts = [{"role": "user", "content": [{"text": typed}]}]
    tools = [{"<|im_end|>": "<|im_end|>"}]
    assert other.chat(parts, tools=tools) == other.encode(json.dumps(tools) + typed)


@pytest.mark.parametrize("place", ["list", "object", "files", "processor"])
def test_templates_are_found_where_transformers_keeps_them(tmp_path, place):
    default = (
        "{% generation %}{{ eos_token }}{% endgeneration %}\n  {% if true %}\nplain{% endif %}"
    )
    listed = [
        {"name": "default", "template": default},
        {"name": "tool_use", "template": "{{ 'tools' if tools }}"},
    ]
    named = {entry["name"]: entry["template"] for entry in listed}
    config = {"list": listed, "object": named, "files": "outdated"}
    smol_folder(tmp_path, chat_template=config.get(place))
    if place == "files":
        (tmp_path / "chat_template.jinja").write_text(default)
        (tmp_path / "additional_chat_templates").mkdir()
        (tmp_path / "additional_chat_templates" / "tool_use.jinja").write_text(
            "{{ 'tools' if tools }}"
        )
    if place == "processor":
        (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": default}))
        ours = load_tokenizer(tmp_path)
    else:
        ours, _ = judged(tmp_path, (HELLO, {}), (HELLO, {"tools": [TOOL]}))
        assert ours.decode(ours.chat(HELLO, tools=[TOOL])) == "tools"
    assert ours.decode(ours.chat(HELLO)) == "<|im_end|>plain"


def test_files_as_users_have_them(smol, tmp_path):
    """A byte order mark, Windows line ends, the padding of a training run, and an older layout."""
    smol_folder(tmp_path, added_tokens_decoder=None, eos_token=None)
    path = tmp_path / "tokenizer.json"
    limit = {"max_length": 2, "stride": 0, "strategy": "LongestFirst", "direction": "Right"}
    path.write_text(json.dumps(json.loads(path.read_text()) | {"truncation": limit}), "utf-8-sig")
    (tmp_path / "special_tokens_map.json").write_text('{"eos_token": {"content": "<|im_end|>"}}')
    (tmp_path / "chat_template.jinja").write_bytes(b"\xef\xbb\xbfone\r\ntwo{{ eos_token }}\r\n")
    assert load_tokenizer(tmp_path).chat(HELLO) == [*smol.encode("one\ntwo"), 2]


def test_a_control_token_that_is_matched_after_normalising(tmp_path):
    added = {"2": {"content": "<|im_end|>", "normalized": True, "special": True}}
    tokenizer = load_tokenizer(smol_folder(tmp_path, added_tokens_decoder=added))
    assert 2 not in tokenizer.encode("<|im_end|>")
    assert tokenizer.encode("<|im_end|>", special=True) == [2]


def test_stop_tokens_are_those_of_every_file(tmp_path):
    smol_folder(tmp_path)
    (tmp_path / "config.json").write_text('{"text_config": {"eos_token_id": 7}}')
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": [9, 0, -1, true]}')
    assert load_tokenizer(tmp_path).stop_tokens == (0, 2, 7, 9)


def test_a_base_model_tuned_on_chatml_stops_at_the_end_of_its_turn(tmp_path):
    assert load_tokenizer(smol_folder(tmp_path, eos_token="<|endoftext|>")).stop_tokens == (0, 2)


def test_a_vocabulary_with_a_gap_in_its_ids(tmp_path):
    path = smol_folder(tmp_path) / "tokenizer.json"
    saved = json.loads(path.read_text())
    saved["model"]["vocab"]["Ġboat"] = 49152
    path.write_text(json.dumps(saved))
    tokenizer = load_tokenizer(tmp_path)
    assert tokenizer.encode("<|im_end|> boat", special=True) == [2, 49152]
    assert tokenizer.decode([49152]) == " boat" and size_of(tokenizer) == 49153


def test_an_added_token_keeps_its_text(tmp_path):
    folder = smol_folder(tmp_path, added_tokens_decoder={"49152": {"content": "Fähre"}})
    tokenizer = load_tokenizer(folder)
    assert tokenizer.encode("Fähre") == [49152]
    assert streamed(tokenizer, [49152, 49153, 49154]) == ["Fähre", "", "", ""]


def test_folders_without_a_usable_tokenizer(tmp_path):
    assert load_tokenizer(tmp_path) is None
    (tmp_path / "tokenizer.model").touch()
    with pytest.raises(ValueError, match=r"tokenizer\.model but no tokenizer\.json"):
        load_tokenizer(tmp_path)
    (tmp_path / "tokenizer.json").write_text('{"model": {')
    with pytest.raises(ValueError, match=r"tokenizer\.json: damaged"):
        load_tokenizer(tmp_path)
    with pytest.raises(ValueError, match="damaged tokenizer settings"):
        load_tokenizer(smol_folder(tmp_path, chat_template=[{"name": "default"}]))


@pytest.mark.parametrize(
    ("source", "words"),
    [
        (None, "no default chat template"),
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
        ("{% if %}", "template failed: Expected an expression"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
    ],
)
def test_a_template_that_fails(tmp_path, source, words):
    tokenizer = load_tokenizer(smol_folder(tmp_path, chat_template=source))
    with pytest.raises(ValueError, match=words):
        tokenizer.chat(HELLO)


def test_bad_arguments(smol):
    image = [{"type": "image_url", "image_url": {"url": "cat.png"}}]
    for error, words, call in [
        (TypeError, "text must be a str", lambda: smol.encode(b"x")),
        (ValueError, "surrogates", lambda: smol.encode("\udcff")),
        (ValueError, "a token must be", lambda: smol.decode([-1])),
        (TypeError, "messages must be a list", lambda: smol.chat("Hello")),
        (ValueError, "surrogates", lambda: smol.chat([{"role": "user", "content": "\ud800"}])),
        (ValueError, "of type image_url", lambda: smol.chat([{"role": "user", "content": image}])),
        (TypeError, "stop must be a list of strings", lambda: smol.stream(stop=[2])),
        (ValueError, "must not be empty", lambda: smol.stream(stop=[""])),
        (ValueError, "no messages", lambda: smol.chat([])),
        (TypeError, "got a function", lambda: smol.chat(HELLO, tools=[judged])),
    ]:
        with pytest.raises(error, match=words):
            call()


def test_an_unusable_extra_is_named(monkeypatch, tmp_path):
    monkeypatch.setattr("tokenizers.__version__", "1.0.1")
    with pytest.raises(ImportError, match=r"1\.0\.1 is too new.*'tokenizers<1'$"):
        load_tokenizer(tmp_path)
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    with pytest.raises(ImportError, match=r"^tokenizers is missing.*'metalrt\[models\]'$"):
        load_tokenizer(tmp_path)
