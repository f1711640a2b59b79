"""How many sequences the server makes room for, when it is not told."""

import metalrt
from metalrt._cli.serve import _sequences
from tests.models.decoding import tiny


def test_states_do_not_crowd_out_the_context():
    hybrid, attention = (tiny(metalrt.device("cpu"), name) for name in ("qwen3_5", "llama"))
    one, two = (hybrid._decoder_bytes(count, 256)[0] for count in (1, 2))
    rooms = [one + states * (two - one) for states in (0, 2, 6, 14, 99)]
    assert [_sequences(hybrid, 256, room, None) for room in rooms] == [1, 2, 4, 8, 8]
    assert _sequences(attention, 256, attention._decoder_bytes(1, 256)[0], None) == 8
