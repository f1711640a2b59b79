"""How many sequences the server makes room for, when it is not told."""

from unittest import mock

import metalrt
from metalrt._cli.serve import _plan, _sequences
from metalrt.models import _drafters
from tests.models.decoding import VOCABULARY, tiny
from tests.models.drafts import write_draft


def test_states_do_not_crowd_out_the_context():
    hybrid, attention = (tiny(metalrt.device("cpu"), name) for name in ("qwen3_5", "llama"))
    one, two = (hybrid._decoder_bytes(count, 256)[0] for count in (1, 2))
    rooms = [one + states * (two - one) for states in (0, 2, 6, 14, 99)]
    assert [_sequences(hybrid, 256, room, None) for room in rooms] == [1, 2, 4, 8, 8]
    assert _sequences(attention, 256, attention._decoder_bytes(1, 256)[0], None) == 8


def test_the_search_for_a_context_loads_a_draft_once(tmp_path):
    model, draft = tiny(metalrt.device("cpu")), str(tmp_path)
    write_draft(tmp_path, VOCABULARY, 64, 3)
    room = model._decoder_bytes(1, 100, _drafters.open_drafter(draft, model._network))[0]
    with mock.patch.object(_drafters, "load_drafter", wraps=_drafters.load_drafter) as load:
        sequences, context, memory = _plan(model, None, None, room, draft)
    assert load.call_count == 1
    assert context >= 100 and model.decoder(sequences, context, draft, memory=memory).memory <= room
