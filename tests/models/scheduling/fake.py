"""A runner with no device, whose "model" gives a wrong token if any cache is wrong.

Each cell of a cache holds a hash of the tokens up to its position, made from the cells that a real
layer would read. The next token comes from the last hash.
"""

from metalrt import AllocationError, ExecutionError
from metalrt.models._decoding.request import Report, Status
from metalrt.models._decoding.work import Limits, Move

PAGE, WINDOW, VOCABULARY = 4, 5, 3
KINDS = ("attention", "hybrid", "windowed")


def digest(tokens):
    value = 0
    for token in tokens:
        value = hash((value, token))
    return value


def next_token(value):
    return value % 1009 % VOCABULARY


class Runner:
    def __init__(self, kind, slots, rows, chunk, ahead, exact, rng):
        reach = {"attention": None, "hybrid": 0, "windowed": chunk}[kind]
        self.limits = Limits(slots, rows, chunk, chunk, 10**9, reach, exact)
        self.kind, self.ahead, self.rng = kind, ahead, rng
        self.ring = WINDOW + chunk + 2 * rows
        self.cells = {}  # (page, offset): (token, hash)
        self.slots = {slot: {} for slot in range(slots)}  # "state", "hidden" and the ring's cells
        self.saved, self.lanes = {}, {}
        self.computed = self.passes = 0
        self.failures = 0.0  # the chance of one for each token, and for each wait

    def copy(self, copy):
        move, source, target, position = copy
        if move is Move.PAGE:
            self.cells |= {(target, i): self.cells.get((source, i)) for i in range(PAGE)}
        elif move is Move.FORK:
            self.slots[target] = dict(self.slots[source])
        elif move is Move.SAVE:
            keys = ["state", *(at % self.ring for at in range(position - WINDOW, position))]
            self.saved[target] = {key: self.slots[source].get(key) for key in keys}
        else:
            self.slots[target] = dict(self.saved[source])

    def _cell(self, request, position):
        return request.pages[position // PAGE], position % PAGE

    def _run(self, request, position, token):
        own, value = self.slots[request.slot], 0
        for at in range(position):
            earlier, stored = self.cells[self._cell(request, at)]
            value = hash((value, earlier))
            assert stored == value, "a page holds keys that came from another prefix"
            if self.kind == "windowed" and at > position - WINDOW:
                assert own[at % self.ring] == value, "a window is wrong"
        if self.kind == "hybrid" and position:
            assert own["state"] == value, "a state is wrong"
        own["state"] = own[position % self.ring] = value = hash((value, token))
        self.cells[self._cell(request, position)] = token, value
        if self.failures and self.rng.random() < self.failures:
            raise AllocationError("planted")
        return value

    def prefill(self, pieces):
        reports = []
        self.passes += 1
        assert 0 <= sum(piece.stop - piece.start for piece in pieces) <= self.limits.chunk
        for request, start, stop, saves, _, draws in pieces:
            own = self.slots[request.slot]
            for position in range(start, stop):
                own["hidden"] = self._run(request, position, request.tokens[position])
                self.computed += 1
                for snapshot in saves:
                    if snapshot.position == position + 1:
                        self.copy((Move.SAVE, request.slot, snapshot.row, position + 1))
            if request.run.reader and stop == len(request.tokens):
                request.run.reader(own["hidden"])
            if draws:
                reports.append(Report([next_token(own["hidden"])], []))
                self.lanes[request.run] = stop, reports[-1].tokens[0]
        self.wait()
        return reports

    def prepare(self, requests):
        self.lanes = {run: x for run, x in self.lanes.items() if run.status is Status.DECODING}
        for request in requests:
            self.lanes.setdefault(request.run, (len(request.tokens) - 1, request.tokens[-1]))
        return Round(self, requests)

    def runs_ahead(self, requests):
        return self.ahead

    def wait(self):
        if self.failures and self.rng.random() < self.failures:
            self.cells = dict.fromkeys(self.cells, (-1, "lost"))
            raise ExecutionError("planted")

    def reset(self):
        self.lanes = {}


class Round:
    def __init__(self, runner, requests):
        self.runner, self.reports = runner, dict.fromkeys(requests)

    def launch(self):
        runner = self.runner
        for request in self.reports:
            run, tokens = request.run, []
            first = runner.lanes[run] and runner.lanes[run][0]
            for _ in range(runner.rng.randint(1, runner.limits.rows)):
                if lane := runner.lanes[run]:
                    tokens.append(next_token(runner._run(request, *lane)))
                    over = tokens[-1] in run.stops or lane[0] + 2 >= run.end
                    runner.lanes[run] = None if over else (lane[0] + 1, tokens[-1])
            for position in (
                range(first + len(tokens), first + runner.limits.rows) if tokens else ()
            ):
                runner.cells[runner._cell(request, position)] = -1, "a rejected draft"
                runner.slots[request.slot][position % runner.ring] = "a rejected draft"
            self.reports[request] = Report(tokens, [])

    def finish(self):
        pass

    def wait(self):
        self.runner.wait()

    def report(self, request):
        return self.reports[request]
