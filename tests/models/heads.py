"""Judges of a multi-token prediction head: its twin, and weights whose drafts are right."""

import copy
import functools

import numpy as np
from safetensors.numpy import load_file

from metalrt import ops
from metalrt.models._decoding import depth, runner
from metalrt.models._drafters.mtp import MTP
from tests.models import checkpoints
from tests.models.decoding import VOCABULARY

WIDTH = 64
_OUTPUTS = ("o_proj.weight", "out_proj.weight", "down_proj.weight")


def head_of(name):
    """The head's tensors in `checkpoints.released(name)`."""
    shards = map(load_file, checkpoints.released(name).glob("*.safetensors"))
    return {key: x for shard in shards for key, x in shard.items() if key.startswith("mtp.")}


@functools.cache
def twin(name):
    """The head from transformers' layers, with no cache, and with the pair (t + 1, t) at t.

    It is a function from a text and its drafts to the logits that each draft is drawn from.
    """
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(checkpoints.tiny(name))
    body, stored = model.model, {k[4:]: torch.from_numpy(x) for k, x in head_of(name).items()}
    for i in range(getattr(model.config, "num_experts", 0)):
        parts = [stored.pop(f"layers.0.mlp.experts.{i}.{x}_proj.weight") for x in ("gate", "up")]
        down = stored.pop(f"layers.0.mlp.experts.{i}.down_proj.weight")
        for stack, expert in ("gate_up_proj", torch.cat(parts)), ("down_proj", down):
            key = f"layers.0.mlp.experts.{stack}"
            stored[key] = torch.cat([stored.get(key, expert[None][:0]), expert[None]])
    head = torch.nn.Module()
    head.fc = torch.nn.Linear(2 * WIDTH, WIDTH, bias=False)
    head.layers = torch.nn.ModuleList([copy.deepcopy(body.layers[1])])
    for norm in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"):
        setattr(head, norm, copy.deepcopy(body.norm))
    head.load_state_dict(stored)

    @torch.no_grad()
    def logits(tokens, drafts):
        hidden, rows = body(torch.tensor([tokens[:-1]])).last_hidden_state, []
        for count in range(len(drafts)):
            embedded = body.embed_tokens(torch.tensor([tokens[1:] + drafts[:count]]))
            pair = head.pre_fc_norm_embedding(embedded), head.pre_fc_norm_hidden(hidden)
            x, length = head.fc(torch.cat(pair, -1)), hidden.shape[1]
            positions = torch.arange(length)[None]
            axes = positions if name == "qwen3_next" else positions.expand(3, 1, -1)
            causal = torch.full((1, 1, length, length), -torch.inf).triu(1)
            x = head.layers[0](x, body.rotary_emb(x, axes), attention_mask=causal)
            hidden = torch.cat([hidden, head.norm(x[:, -1:])], 1)
            rows.append(model.lm_head(hidden[0, -1]).numpy())
        return np.array(rows)

    return logits


def fix_rows(monkeypatch, *rows):
    """Rounds take these numbers of rows in turn, whatever they cost."""
    turns = iter(rows * 10_000)
    monkeypatch.setattr(depth.Depth, "rows", lambda *_: next(turns))


def spy(monkeypatch, decoder, bias):
    """A list that gets (text, drafts, their logits) for each sequence of each round that drafts.

    The drafts are drawn with this bias, so a run that shares it accepts many.
    """
    own, network = decoder._runner, decoder._runner.passes.network
    dev, lanes = network.device, len(own.rounds.drafts)
    logits, drafts = dev.zeros((lanes, 3, VOCABULARY)), dev.zeros((lanes, 3), "int32")
    added = dev.array(np.float32([bias.get(token, 0) for token in range(VOCABULARY)]))
    head, propose, report = network.head, MTP.propose, runner._Round.report
    seen, made = [], []

    def keep_logits(x):
        made.append(head(x))
        return ops.add(made[-1], added)

    def keep_drafts(self, *arguments):
        made.clear()
        draft = propose(self, *arguments)
        for i, rows in enumerate(made):
            logits[: len(rows), i].copy_from(rows[:, 0])
        drafts[: len(draft.tokens), : len(made)].copy_from(draft.tokens)
        return draft

    def note(self, request):
        if self.runner is own and self.rows > 1:
            part = [held for held, _ in own.lanes.held].index(request), slice(self.rows - 1)
            seen.append((list(request.tokens), drafts[part].tolist(), np.array(logits[part])))
        return report(self, request)

    monkeypatch.setattr(own, "_ahead", False)
    monkeypatch.setattr(network, "head", keep_logits)
    monkeypatch.setattr(MTP, "propose", keep_drafts)
    monkeypatch.setattr(runner._Round, "report", note)
    return seen


def _silence(tensors):
    for name in tensors:
        if name.endswith(_OUTPUTS):
            tensors[name] = np.zeros_like(tensors[name])


def counting(tensors):
    """Edits the tiny dense model to count modulo WIDTH, and adds a head that counts on.

    The head reads only the hidden state, so its drafts are right just if that is the right one.
    """
    tensors |= head_of("qwen3_5")
    _silence(tensors)
    table, step = np.eye(VOCABULARY, WIDTH, dtype=np.float32), np.roll(np.eye(WIDTH), 1, 0)
    tensors["model.embed_tokens.weight"] = table
    tensors["lm_head.weight"] = np.float32(table @ step)
    tensors["mtp.fc.weight"] = np.float32(np.hstack([0 * step, step]))


def bigram(tensors, added=0, sharpness=1):
    """Edits it to see only its last token, and gives a head with its logits times `sharpness`.

    `added` is what the converter has added to the model's gains. The head's are as released.
    """
    head = head_of("qwen3_5")
    _silence(tensors), _silence(head)
    (gain,) = (x + 1 - added for name, x in tensors.items() if name.endswith("model.norm.weight"))
    undo = np.diag(1 / (1 + head["mtp.pre_fc_norm_embedding.weight"]))
    head["mtp.fc.weight"] = np.hstack([undo, 0 * undo])
    head["mtp.norm.weight"] = sharpness * gain - 1
    return head
