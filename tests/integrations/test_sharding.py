"""Two ranks on loopback, under each framework's own engine. Run as a module, this is one rank."""

import contextlib
import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

pytestmark = pytest.mark.slow

TOKENS = np.random.default_rng(0).integers(1, 96, (2, 22))
PARTS = np.split(TOKENS, [20, 21], axis=1)  # a prompt and two steps


def mlx_rank(folder):
    import mlx.core as mx

    from metalrt.integrations.mlx import patch
    from tests.integrations.mlx.test_models import make_model

    mx.set_default_device(mx.cpu)  # on Metal the kernels are MLX's to launch, and not counted
    model = make_model(mx, "qwen3_5", vocab_size=96)
    whole = np.array(model(mx.array(TOKENS)))
    model.shard(mx.distributed.init(strict=True, backend="ring"))
    cache = patch(model).make_cache()
    logits = [np.array(model(mx.array(part), cache=cache)) for part in PARTS]
    return whole, logits, cache[0][1].shape[1] / 4


def torch_rank(folder):
    import torch
    from transformers import AutoModelForCausalLM
    from transformers.distributed import DistributedConfig

    from metalrt.integrations.transformers import patch
    from tests.integrations.pytorch import models

    rank = int(os.environ["RANK"])
    torch.set_grad_enabled(False)
    torch.distributed.init_process_group("gloo", f"file://{folder}/store", world_size=2, rank=rank)
    stock = models.build(models.QWEN, "cpu", num_key_value_heads=2)
    if rank == 0:
        stock.save_pretrained(folder / "model")
    torch.distributed.barrier()
    model = AutoModelForCausalLM.from_pretrained(
        folder / "model", distributed_config=DistributedConfig(tp_size=2)
    )
    cache = models.new_cache(patch(model))
    logits = [model(torch.tensor(part), None, None, cache).logits.numpy() for part in PARTS]
    weight = model.model.layers[0].linear_attn.in_proj_qkv.weight
    own = weight.to_local() if hasattr(weight, "to_local") else weight
    torch.distributed.destroy_process_group()
    return stock(torch.tensor(TOKENS)).logits.numpy(), logits, len(own) / 384


def _ring(folder):
    with socket.socket() as first, socket.socket() as second:
        for each in (first, second):
            each.bind(("127.0.0.1", 0))
        hosts = [[f"127.0.0.1:{each.getsockname()[1]}"] for each in (first, second)]
    (folder / "hosts.json").write_text(json.dumps(hosts))
    return [{"MLX_HOSTFILE": str(folder / "hosts.json"), "MLX_RANK": str(rank)} for rank in (0, 1)]


def _gloo(folder):
    common = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", "WORLD_SIZE": "2"}
    common |= {"CUDA_VISIBLE_DEVICES": "", "HF_HUB_OFFLINE": "1"}
    return [common | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in (0, 1)]


@pytest.mark.parametrize(("rank", "group"), [("mlx_rank", _ring), ("torch_rank", _gloo)])
def test_two_ranks_give_the_unsharded_logits_on_our_kernels(tmp_path, rank, group):
    command = [sys.executable, "-m", "tests.integrations.test_sharding", rank, str(tmp_path)]
    with contextlib.ExitStack() as stack:
        processes = []
        for number, variables in enumerate(group(tmp_path)):
            root, environment = Path(__file__).parents[2], os.environ | variables
            started = subprocess.Popen([*command, str(number)], cwd=root, env=environment)
            processes.append(stack.enter_context(started))
            stack.callback(started.kill)
        assert [process.wait(600) for process in processes] == [0, 0]
    for number in (0, 1):
        report = np.load(tmp_path / f"{number}.npz")
        np.testing.assert_allclose(report["sharded"], report["whole"], atol=2e-4)
        assert report["share"] == 0.5, "the layer was not sharded"
        assert report["dispatches"] == 2 * len(PARTS)


if __name__ == "__main__":
    import metalrt

    name, folder, number = sys.argv[1:]
    whole, logits, share = globals()[name](Path(folder))
    dispatches, sharded = metalrt.device("cpu").counters.dispatches, np.concatenate(logits, axis=1)
    np.savez(
        f"{folder}/{number}.npz", whole=whole, sharded=sharded, share=share, dispatches=dispatches
    )
