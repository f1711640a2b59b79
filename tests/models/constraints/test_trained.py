"""SmolLM2's trained weights under constraints, through the decoder."""

import json

import pytest

from metalrt import models
from tests.models import checkpoints
from tests.models.constraints.support import SCHEMAS, validate

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("draft", [None, "lookup"])
def test_100_sampled_answers_are_valid_under_their_schemas(hardware, draft):
    """Each batch mixes all the schemas. The prompts quote them, so that lookup drafts JSON."""
    model = models.load(checkpoints.smollm2("Q4_0"), device=hardware)
    tokenizer, decoder = model.tokenizer, model.decoder(len(SCHEMAS), 400, draft)
    decoder._runner._ahead = not draft  # as on a GPU
    constraints = [models.Constraint.json(schema) for schema in SCHEMAS]
    requests = [f"Answer in JSON: {json.dumps(schema)}" for schema in SCHEMAS]
    prompts = [tokenizer.chat([{"role": "user", "content": text}]) for text in requests]
    answers = set()
    for batch in range(100 // len(SCHEMAS)):
        sequences = [decoder.sequence() for _ in SCHEMAS]
        sampling = models.Sampling(temperature=1.2, seed=batch + 100 * bool(draft))
        for sequence, prompt, constraint in zip(sequences, prompts, constraints, strict=True):
            sequence.start(prompt, 200, sampling, constraint=constraint)
        while not all(sequence.done for sequence in sequences):
            decoder.step()
        for sequence, prompt, schema in zip(sequences, prompts, SCHEMAS, strict=True):
            assert sequence.finish_reason == "stop"
            validate(text := tokenizer.decode(sequence.tokens[len(prompt) : -1]), schema)
            answers.add(text)
            sequence.close()
    assert len(answers) > 70
    assert not draft or 0 < decoder.stats.accepted < decoder.stats.drafted
