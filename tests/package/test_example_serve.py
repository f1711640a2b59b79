"""examples/serve.py, on every device."""

import importlib
from pathlib import Path

import pytest


@pytest.fixture
def serve(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    return importlib.import_module("serve")


def served(serve, dev, temperature=0.0):
    requests = serve.random_requests(5, 16, temperature)
    server = serve.Server(dev, lanes=2, rows=5)
    waits = dev.counters.waits
    server.serve(requests)
    return server, requests, dev.counters.waits - waits


def test_speculative_output_equals_plain_output_with_one_wait_a_round(serve, dev):
    server, requests, waits = served(serve, dev)
    assert waits == server.rounds
    assert 0 < server.accepted < server.tried
    for request in requests:
        assert request.answer == serve.plain_greedy(server.model, request)


def test_the_answers_depend_on_the_rollback(serve, monkeypatch):
    commit = serve.Model.commit

    def commit_rejected_drafts_too(model, inputs, batch):
        commit(model, inputs, serve.Batch(lengths=batch.lengths, slots=batch.slots))

    monkeypatch.setattr(serve.Model, "commit", commit_rejected_drafts_too)
    with pytest.raises(SystemExit, match="differs from plain greedy"):
        serve.main(["--device", "cpu"])


def test_sampling_gives_other_answers_of_the_same_lengths(serve, dev):
    server, requests, waits = served(serve, dev, temperature=1.0)
    assert waits == server.rounds
    assert all(len(request.answer) == request.length for request in requests)
    assert requests[0].answer != serve.plain_greedy(server.model, requests[0])


def test_the_command_reports_its_check(serve, capsys):
    serve.main(["--device", "cpu"])
    assert "every answer equals plain greedy decoding" in capsys.readouterr().out
