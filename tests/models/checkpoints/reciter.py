"""Tiny Llama checkpoints whose weights are set so that they recite one answer, in any template.

A token's embedding is its id in bits. By RoPE alone, each attention head copies the bits of the
token at one fixed distance back. Each neuron of the MLP then fires on one run of tokens, and writes
the bits of the token that comes next. Where none fires, the likeliest token is a stop.
"""

import json
import re

import numpy as np
import tokenizers
from safetensors.numpy import save_file

_BITS, _HEADS, _HEAD_DIM, _WIDTH, _THETA = 16, 8, 32, 192, 100.0
_ONE, _NEXT = (_HEADS + 1) * _BITS, (_HEADS + 2) * _BITS  # where those channels begin
_CONTROLS = re.compile(r'<\|[\w"]+\|?>|<\w+\|>')
_PLAIN_MARKERS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]  # as in Qwen's vocabulary


def _tokenizer(text, controls):
    bpe = tokenizers.Tokenizer(tokenizers.models.BPE())
    bpe.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    bpe.decoder = tokenizers.decoders.ByteLevel()
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=1000, special_tokens=controls, initial_alphabet=alphabet, show_progress=False
    )
    bpe.train_from_iterator([_CONTROLS.sub(" ", text)], trainer)
    bpe.add_tokens([marker for marker in _PLAIN_MARKERS if marker in text])
    return bpe


def _weights(size, cue, answer):
    codes = ((np.arange(size)[:, None] >> np.arange(_BITS)) & 1) * 2.0 - 1
    embedding, head = np.zeros((2, size, _WIDTH))
    embedding[:, :_BITS], embedding[:, _ONE:_NEXT] = codes, 1
    head[:, _NEXT : _NEXT + _BITS], head[answer[-1], _ONE] = 8 * codes, 8

    q, o = np.zeros((2, _HEADS, _HEAD_DIM, _WIDTH))
    k, v = np.zeros((2, _HEAD_DIM, _WIDTH))
    k[: _HEAD_DIM // 2, _ONE], v[:_BITS, :_BITS] = 1, np.eye(_BITS)
    for i in range(_HEADS):
        angles = -(i + 1) * _THETA ** -np.linspace(0, 1, _HEAD_DIM // 2, endpoint=False)
        q[i, :, _ONE] = 150 * np.concatenate([np.cos(angles), np.sin(angles)])
        o[i, :_BITS, (i + 1) * _BITS : (i + 2) * _BITS] = np.eye(_BITS)

    gate, up, down = np.zeros((3, -(-len(answer) // 64) * 64, _WIDTH))
    runs = [tuple((cue + answer[:i])[::-1][: _HEADS + 1]) for i in range(len(answer))]
    for i, (run, token) in enumerate(zip(runs, answer, strict=True)):
        assert sum(other[: len(run)] == run for other in runs) == 1, "the answer repeats itself"
        gate[i, : len(run) * _BITS] = 20 * codes[list(run)].ravel()
        gate[i, _ONE], up[i, _ONE] = 20 * (1 - len(run) * _BITS), 1 / 20
        down[i, _NEXT : _NEXT + _BITS] = codes[token]

    def undo_norm(blocks):
        return np.full(_WIDTH, (blocks * _BITS / _WIDTH) ** 0.5)

    layer = {
        "input_layernorm": undo_norm(2),
        "self_attn.q_proj": q.reshape(-1, _WIDTH),
        "self_attn.k_proj": k,
        "self_attn.v_proj": v,
        "self_attn.o_proj": o.reshape(-1, _WIDTH).T,
        "post_attention_layernorm": undo_norm(_HEADS + 2),
        "mlp.gate_proj": gate,
        "mlp.up_proj": up,
        "mlp.down_proj": down.T,
    }
    outer = {"model.embed_tokens": embedding, "model.norm": np.ones(_WIDTH), "lm_head": head}
    return outer | {f"model.layers.0.{name}": values for name, values in layer.items()}


def write_reciter(folder, template, cue, answer, stops):
    """After a prompt that ends in `cue`, the model says `answer`, and then the first of `stops`."""
    text = f"{template} {cue}{answer} {' '.join(stops)}"
    bpe = _tokenizer(text, sorted({*_CONTROLS.findall(text), "<|constrain|>"}))
    cue, answer = (bpe.encode(part).ids for part in (cue, answer + stops[0]))
    weights = _weights(-(-bpe.get_vocab_size() // 64) * 64, cue, answer)
    config = {
        "model_type": "llama",
        "vocab_size": len(weights["lm_head"]),
        "hidden_size": _WIDTH,
        "intermediate_size": len(weights["model.layers.0.mlp.up_proj"]),
        "num_hidden_layers": 1,
        "num_attention_heads": _HEADS,
        "num_key_value_heads": 1,
        "head_dim": _HEAD_DIM,
        "max_position_embeddings": 32768,
        "rms_norm_eps": 1e-9,
        "rope_theta": _THETA,
        "eos_token_id": [bpe.token_to_id(stop) for stop in stops],
    }
    folder.mkdir(parents=True)
    bpe.save(str(folder / "tokenizer.json"))
    named = {"bos_token": "", "eos_token": stops[0], "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(named))
    (folder / "config.json").write_text(json.dumps(config))
    tensors = {f"{name}.weight": np.ascontiguousarray(w, np.float32) for name, w in weights.items()}
    save_file(tensors, folder / "model.safetensors")
    return folder
