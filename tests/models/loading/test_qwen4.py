"""Qwen4's files: a table of the real size, what converters vary, and what is refused."""

import itertools
import json
import math
import shutil

import ml_dtypes
import numpy as np
import pytest

from metalrt.models._load import load_network, random_network
from tests.models.checkpoints import converted, expected, released, tiny
from tests.models.checkpoints.configs import CONFIGS
from tests.models.checkpoints.editing import edit_folder, edit_gguf
from tests.models.loading.support import assert_matches, assert_refused, logits_of
from tests.support.arrays import assert_close
from tests.support.processes import run_code

NAME, PLE = "qwen4_exp", "model.layers.2.ple."
# The released model's table, with its multipliers. Its heads have the first primes from 20 million.
ROWS, SHARDS, ROW = 320_001_536, 128, 160
MULTIPLIERS = [23703573157769, 20109073645365, 8052911324071]
PRIMES = (n for n in itertools.count(20_000_000) if all(n % k for k in range(2, 4473)))
SIZES = list(itertools.islice(PRIMES, 16))
OFFSETS = [0, *itertools.accumulate(SIZES[:-1])]
TRIGRAM = [317, 5, 300]


def picked_rows():
    first, second, third = (x * y for x, y in zip(TRIGRAM[::-1], MULTIPLIERS, strict=True))
    hashes = [first ^ second] * 8 + [first ^ second ^ third] * 8
    return [x % size + at for x, size, at in zip(hashes, SIZES, OFFSETS, strict=True)]


def fill_sparsely(path, start, rows):
    """Extends a file by a table of holes, but for the rows of TRIGRAM."""
    with open(path, "r+b") as file:
        file.truncate(start + ROWS * rows[0].nbytes)
        for number, row in zip(picked_rows(), rows, strict=True):
            file.seek(start + number * row.nbytes)
            file.write(row.tobytes())


def projection(rng, rows):
    return rng.normal(0, 0.02, (rows, 16 * ROW)).astype(np.float32)


def in_safetensors(folder, rng):
    def widen(tensors):
        for name in [name for name in tensors if "ngram_embedding" in name]:
            del tensors[name]
        constants = "layer_multipliers", "ngram_heads_vocab_sizes", "ngram_heads_offsets"
        for name, values in zip(constants, (MULTIPLIERS, SIZES, OFFSETS), strict=True):
            tensors[f"{PLE}ple_embedding.{name}"] = np.array(values)
        tensors[f"{PLE}key_proj.weight"] = projection(rng, 192)
        tensors[f"{PLE}value_proj.weight"] = projection(rng, 64)

    edit_folder(tiny(NAME), folder, widen, heads_per_ngram=8, ple_embed_dim=16 * ROW)
    (folder / "model.safetensors").rename(folder / "model-1.safetensors")
    shape = [ROWS // SHARDS, ROW]
    entries = {
        f"{PLE}ple_embedding.ngram_embedding.shard_{i}.weight": {
            "dtype": "BF16",
            "shape": shape,
            "data_offsets": [2 * math.prod(shape) * n for n in (i, i + 1)],
        }
        for i in range(SHARDS)
    }
    header, path = json.dumps(entries).encode(), folder / "model-2.safetensors"
    path.write_bytes(len(header).to_bytes(8, "little") + header)
    rows = rng.normal(size=(16, ROW)).astype(ml_dtypes.bfloat16)
    fill_sparsely(path, 8 + len(header), rows)
    return folder, rows.astype(np.float32)


def in_gguf(folder, rng):
    import gguf

    def widen(metadata, tensors):
        del tensors["per_layer_token_embd.weight"]
        tensors["blk.2.ple_key.weight"] = projection(rng, 192), 0
        tensors["blk.2.ple_value.weight"] = projection(rng, 64), 0
        metadata["split.count"] = 2
        metadata["qwen4exp.embedding_length_per_layer_input"] = ROW
        metadata["qwen4exp.ple.heads_per_ngram"] = 8
        # These lists keep their type, which is uint64.
        metadata["qwen4exp.ple.layer_multipliers"][:] = MULTIPLIERS
        metadata["qwen4exp.ple.head_vocab_sizes"][:] = SIZES
        metadata["qwen4exp.ple.head_offsets"][:] = OFFSETS

    first, second = (folder / f"model-0000{n}-of-00002.gguf" for n in (1, 2))
    edit_gguf(converted(NAME, "f32.gguf"), first, widen)
    kind, rows = gguf.GGMLQuantizationType.IQ4_NL, rng.integers(0, 256, (16, 5, 18), np.uint8)
    rows[:, :, :2] = np.full(1, 0.01, np.float16).view(np.uint8)
    writer = gguf.GGUFWriter(second, "qwen4exp")
    writer.add_tensor_info("per_layer_token_embd.weight", (ROWS, 90), np.uint8, ROWS * 90, kind)
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_ti_data_to_file()
    writer.close()
    fill_sparsely(second, -(-second.stat().st_size // 32) * 32, rows)
    return first, gguf.quants.dequantize(rows.reshape(16, -1), kind)


@pytest.mark.parametrize("write", [in_safetensors, in_gguf])
def test_a_table_of_the_real_size_stays_in_its_file(tmp_path, rng, write):
    source, rows = write(tmp_path, rng)
    assert_close(
        load_network(source).network.host_input(np.array([TRIGRAM]))[0], rows.ravel(), 1e-6
    )
    run_code(f"""
        import psutil
        from metalrt import models

        model = models.load({str(source)!r}, device=metalrt.device("cpu"))
        sequence = model.decoder(context=400).sequence()
        assert len(list(sequence.generate(list(range(320)), 50, stop=[]))) == 50
        assert psutil.Process().memory_info().rss < 200e6
    """)


def test_a_table_that_is_overwritten_is_not_read(tmp_path):
    copy = shutil.copy(converted(NAME, "f32.gguf"), tmp_path)
    read = load_network(copy).network.host_input
    with open(copy, "r+b") as file:
        file.write(bytes(100))
    with pytest.raises(ValueError, match="overwritten while it was in use"):
        read(np.array([[1, 2, 3]]))


def test_the_released_layout_has_the_table_in_shards():
    assert (
        "ngram_embedding.shard_3" in (released(NAME) / "model.safetensors.index.json").read_text()
    )


def test_a_quantised_table():
    def rows(form):
        windows = np.lib.stride_tricks.sliding_window_view(expected(NAME)[0], 3)
        return load_network(converted(NAME, form)).network.host_input(windows)

    assert_close(rows("q8_0.gguf"), rows("exact-q8_0.gguf"), 1e-6)
    assert not np.array_equal(rows("q8_0.gguf"), rows("f32.gguf"))


@pytest.mark.parametrize("ratios", [[0, 4, 0], [0, 0, 0]])
def test_gguf_with_separate_mixers_and_with_or_without_ratios(tmp_path, ratios):
    def separate(metadata, tensors):
        metadata["qwen4exp.attention.compress_ratios"] = ratios
        joined = [name for name in tensors if "down_inject" in name]
        assert joined
        for name in joined:
            data, kind = tensors.pop(name)
            tensors[name.replace("_inject", "")] = data[:32], kind
            tensors[name.replace("down_", "")] = data[32:], kind

    assert_matches(edit_gguf(converted(NAME, "f32.gguf"), tmp_path / "a.gguf", separate), NAME)


def test_a_larger_budget_gives_other_logits_only_beyond_the_smaller(tmp_path):
    tokens, logits = expected(NAME)
    dense = logits_of(edit_folder(tiny(NAME), tmp_path, indexer_budget=64), tokens, turns=(45,))
    errors = abs(dense - logits).max(-1)
    assert errors[:15].max() < 1e-4 < errors[15:].min()


def test_random_weights_have_a_small_table():
    network = random_network(CONFIGS[NAME] | {"ngram_vocab_size_base": 20_000_000}, format="Q4_0")
    assert network.host_input(np.array([TRIGRAM])).std() > 0


def _without(part):
    return lambda tensors: tensors.pop(next(name for name in tensors if part in name))


def _as_mlx(tensors):
    tensors |= {name: x.swapaxes(1, 2).copy() for name, x in tensors.items() if "conv1d" in name}


def _empty_head(tensors):
    tensors[f"{PLE}ple_embedding.ngram_heads_vocab_sizes"][0] = 0


@pytest.mark.parametrize(
    ("change", "settings", "cause"),
    [
        (_without("shard_3"), {}, "shard_2.weight ends the table at 84 rows"),
        (_without("layer_multipliers"), {}, "layer_multipliers is missing"),
        (_empty_head, {}, r"heads of \[0, 59\]"),
        (_as_mlx, {}, "MLX's conversions of Qwen4 do not say"),
        (None, {"indexer_compress_ratio": 3}, "indexer_compress_ratio must divide 64"),
        (None, {"indexer_budget": 10}, "indexer_budget must be at most 2048 whole blocks of 4"),
        (None, {"indexer_kv_heads": 2}, "indexer_kv_heads must be 1"),
        (None, {"output_gate_type": "tanh"}, "output_gate_type must be"),
        (None, {"ple_layer_ids": [0]}, "ple_layer_ids must name some of the layers 1..3"),
        (None, {"eos_token_id": None}, "eos_token_id must name the token"),
    ],
)
def test_refusals(tmp_path, change, settings, cause):
    assert_refused(edit_folder(tiny(NAME), tmp_path, change, **settings), cause)


def test_gguf_with_mixed_types_in_joined_matrices(dev, tmp_path):
    """The indexer's keys are then float16. Rounding swaps a few close blocks and experts."""

    def mix(_, tensors):
        import gguf

        for name in [name for name in tensors if "down_inject" in name]:
            data, _ = tensors.pop(name)
            tensors[name.replace("_inject", "")] = gguf.quants.quantize(data[:32], 8), 8
            tensors[name.replace("down_", "")] = data[32:], 0
        for name in "blk.1.attn_k.weight", "blk.1.indexer.k_proj.weight", "blk.2.ple_key.weight":
            tensors[name] = tensors[name][0].astype(np.float16), 1

    (tokens, logits), path = expected(NAME), tmp_path / "mixed.gguf"
    found = logits_of(
        edit_gguf(converted(NAME, "f32.gguf"), path, mix), tokens, dev, turns=(40, 1, 4)
    )
    errors = np.linalg.norm(found - logits, axis=-1) / np.linalg.norm(logits, axis=-1)
    assert np.quantile(errors[15:], 0.75) < 1e-2
