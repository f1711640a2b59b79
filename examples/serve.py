"""Continuous batching with speculative decoding, over a small model of Gated DeltaNet layers.

Requests take a lane as one falls free. A round drafts, verifies, accepts and commits in every lane,
and the host waits once, for the new tokens. On a GPU the round is one captured graph.
"""

import argparse
import itertools
from collections import deque
from dataclasses import dataclass, field

import numpy as np
from small_model import VOCABULARY, Model

import metalrt
from metalrt import Batch, ops


@dataclass
class Request:
    prompt: list[int]
    length: int  # of the answer
    arrival: int = 0  # the round before which it comes
    temperature: float = 0.0
    answer: list[int] = field(default_factory=list)


class Server:
    """Lane i keeps its state in slot i. All that changes between rounds lives in buffers."""

    def __init__(self, dev: metalrt.Device, lanes: int, rows: int) -> None:
        self.dev = dev
        self.model = model = Model(dev, lanes, rows)
        self.active: dict[int, Request] = {}
        self.rounds = self.tried = self.accepted = 0
        self.rng = np.random.default_rng(0)

        # Each lane's anchor and drafts. `accept` writes the next anchor straight into it.
        self.window = model.array(np.full((lanes, rows), -1), "int32")
        self.slots = model.empty(lanes, dtype="int32")
        self.maximum = model.empty(lanes, dtype="int32")
        self.temperature = model.array(np.zeros(lanes))
        self.uniforms = model.empty(lanes, 2 * rows - 1)
        # An engine would measure this. Here a full round takes twice as long as an empty one.
        self.cost = model.array(1 + np.arange(lanes * rows + 1) / (lanes * rows))
        # What the host reads is in shared memory.
        self.rows, self.emitted = dev.empty(lanes, "int32"), dev.empty((lanes, rows), "int32")

        self.run_round = self.queue_round  # NumPy stands in for the shaders on the CPU
        if dev.kind != "cpu":
            with dev.capture() as graph:
                self.queue_round()
            self.run_round = graph.replay

    def queue_round(self) -> None:
        model, (lanes, rows) = self.model, self.window.shape
        anchors = self.window[:, 0]
        draft = ops.dflash2_select(
            model.guess(anchors),
            model.hidden,
            *model.codebooks,
            anchors,
            temperature=self.temperature,
            uniforms=self.uniforms[:, rows:],
        )
        self.window[:, 1:].copy_from(draft.tokens)
        ops.verify_rows(draft.confidence, self.cost, maximum=self.maximum, out=self.rows)

        # Verifying leaves the states alone, since only `accept` can tell how far they should move.
        verifying = Batch(lengths=self.rows, slots=self.slots, keep=[0] * lanes)
        hidden, inputs = model.forward(self.window, verifying)
        verdict = ops.accept(
            model.logits(hidden),
            draft,
            temperature=self.temperature,
            uniforms=self.uniforms[:, :rows],
            rows=self.rows,
            out=ops.Verdict(model.empty(lanes, dtype="int32"), self.emitted, anchors),
        )
        model.commit(inputs, Batch(lengths=self.rows, slots=self.slots, keep=verdict.keep))

    def admit(self, joining: dict[int, Request]) -> None:
        """Queues one packed prefill, up to each prompt's last token, which is its first anchor."""
        prefixes = [request.prompt[:-1] for request in joining.values()]
        offsets = [0, *itertools.accumulate(map(len, prefixes))]
        packed = self.model.array(np.array([[*itertools.chain(*prefixes)]], np.int32), "int32")
        self.model.forward(
            packed, Batch(offsets=offsets, slots=list(joining), fresh=[1] * len(joining))
        )
        for lane, request in joining.items():
            self.window[lane, 0].copy_from(request.prompt[-1])
            self.temperature[lane].copy_from(request.temperature)
        self.active |= joining

    def step(self) -> None:
        """Runs one round. A free lane is padding, and no lane checks more rows than it can use."""
        lanes, rows = self.window.shape
        slots, maximum = [-1] * lanes, [1] * lanes
        for lane, request in self.active.items():
            slots[lane], maximum[lane] = lane, min(rows, request.length - len(request.answer))
        self.slots.copy_from(slots)
        self.maximum.copy_from(maximum)
        self.uniforms.copy_from(self.rng.random(self.uniforms.shape, np.float32))
        self.run_round()
        self.dev.synchronize()

        checked, emitted = self.rows.numpy(), self.emitted.numpy()
        self.rounds += 1
        for lane, request in list(self.active.items()):
            tokens = emitted[lane][emitted[lane] >= 0].tolist()
            request.answer += tokens
            self.tried += int(checked[lane]) - 1
            self.accepted += len(tokens) - 1
            if len(request.answer) == request.length:
                del self.active[lane]

    def serve(self, requests: list[Request]) -> None:
        waiting = deque(sorted(requests, key=lambda request: request.arrival))
        for now in itertools.count():
            joining = {}
            for lane in range(len(self.window)):
                if lane not in self.active and waiting and waiting[0].arrival <= now:
                    joining[lane] = waiting.popleft()
            if joining:
                self.admit(joining)
            if self.active:
                self.step()
            elif not waiting:
                return


def plain_greedy(model: Model, request: Request) -> list[int]:
    """The answer with no batching and no speculation: one token, and one wait, at a time."""
    tokens, answer = request.prompt, []
    while len(answer) < request.length:
        batch = Batch(slots=[0], fresh=[not answer])
        hidden, _ = model.forward(model.array(np.array([tokens]), "int32"), batch)
        tokens = [int(np.array(model.logits(hidden[:, -1:])).argmax())]
        answer += tokens
    return answer


def random_requests(count: int, longest: int, temperature: float = 0.0) -> list[Request]:
    rng = np.random.default_rng(1)
    return [
        Request(
            prompt=rng.integers(VOCABULARY, size=rng.integers(1, 13)).tolist(),
            length=int(rng.integers(longest // 4, longest)) + 1,
            arrival=number,
            temperature=temperature,
        )
        for number in range(count)
    ]


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("metal", "cuda", "cpu"), help="default: the best")
    parser.add_argument("--requests", type=int, default=12)
    parser.add_argument("--tokens", type=int, default=48, help="in the longest answer")
    parser.add_argument("--lanes", type=int, default=4)
    parser.add_argument("--rows", type=int, default=6, help="the anchor and the drafts of a lane")
    parser.add_argument("--temperature", type=float, default=0.0)
    args = parser.parse_args(argv)
    if min(args.requests, args.tokens, args.lanes, args.rows) < 1:
        parser.error("--requests, --tokens, --lanes and --rows must be positive")

    dev = metalrt.device(args.device)
    requests = random_requests(args.requests, args.tokens, args.temperature)
    server = Server(dev, args.lanes, args.rows)
    waits = dev.counters.waits
    server.serve(requests)
    waits = dev.counters.waits - waits

    for number, request in enumerate(requests):
        print(f"request {number}: {len(request.answer)} tokens, starting {request.answer[:8]}")
    tokens = sum(request.length for request in requests)
    print(f"{dev.name} ({dev.kind}): {tokens} tokens in {server.rounds} rounds with {waits} waits")
    print(f"{server.accepted} of {server.tried} drafts were accepted")
    if args.temperature == 0:
        if any(plain_greedy(server.model, request) != request.answer for request in requests):
            raise SystemExit("an answer differs from plain greedy decoding")
        print("every answer equals plain greedy decoding")


if __name__ == "__main__":
    main()
