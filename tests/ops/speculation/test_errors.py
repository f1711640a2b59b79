import re

import numpy as np
import pytest

from metalrt import ops
from tests.ops.sampling.support import floats
from tests.ops.speculation.support import certain_draft


def zeros(*shape, dtype="float32"):
    return np.broadcast_to(np.zeros((), dtype), shape)


def select(lanes=2, depth=3, vocabulary=20, rank=4, **changes):
    arguments = {
        "logits": zeros(lanes, depth, vocabulary),
        "hidden": zeros(lanes, depth, rank),
        "predecessor": zeros(vocabulary, rank),
        "successor": zeros(vocabulary, rank),
        "anchors": [0] * lanes,
    }
    return ops.dflash2_select(**arguments | changes)


def verify(lanes=2, drafts=2, **changes):
    arguments = {"confidence": zeros(lanes, drafts), "cost": [1] * (lanes * (drafts + 1) + 1)}
    return ops.verify_rows(**arguments | changes)


def accept(lanes=2, depth=3, vocabulary=20, width=4, **changes):
    path = (lanes, max(depth - 1, 0))
    lists = (zeros(*path, width, dtype="int32"), zeros(*path, width))
    draft = ops.Draft(zeros(*path, dtype="int32"), *lists, None)
    return ops.accept(
        **{"target_logits": zeros(lanes, depth, vocabulary), "draft": draft} | changes
    )


NAMES = {select: "dflash2_select", verify: "verify_rows", accept: "accept"}
REFUSALS = [
    (select, {"lanes": 4097}, "logits must have 0 to 4096 lanes, got 4097"),
    (select, {"depth": 65}, "logits must have 1 to 64 rows a lane, got 65"),
    (select, {"depth": 0}, "logits must have 1 to 64 rows a lane, got 0"),
    (select, {"vocabulary": 2**30 + 1}, "logits must have 0 to 1073741824 tokens"),
    (select, {"rank": 4097}, "hidden must have 0 to 4096 columns (its rank), got 4097"),
    (select, {"candidates": 33}, "candidates must be in 1..32, got 33"),
    (select, {"candidates": 0}, "candidates must be in 1..32, got 0"),
    (select, {"hidden": zeros(2, 2, 4)}, "hidden must have shape [L, R, rank]"),
    (select, {"predecessor": zeros(19, 4)}, "predecessor must have shape [vocabulary, rank]"),
    (select, {"successor": zeros(20, 5)}, "successor must have shape [vocabulary, rank]"),
    (select, {"anchors": [0]}, "anchors must be a number or have shape [2]"),
    (select, {"anchors": [0, 20]}, "anchors must be in 0..19, got 20"),
    (select, {"anchors": [-1, 0]}, "anchors must be in 0..19, got -1"),
    (select, {"uniforms": zeros(2, 3)}, "uniforms must have shape [L, 2]"),
    (verify, {"lanes": 4097, "drafts": 0}, "confidence must have 0 to 4096 lanes, got 4097"),
    (verify, {"drafts": 64}, "confidence must have 0 to 63 drafts a lane, got 64"),
    (
        verify,
        {"lanes": 241, "drafts": 17},
        "confidence must have 0 to 4096 drafts in all, got 4097",
    ),
    (verify, {"cost": [1] * 6}, "cost must have shape [L * R + 1] = [7], got [6]"),
    (verify, {"cost": [1, 1, 0, 1, 1, 1, 1]}, "cost must be positive and finite"),
    (verify, {"cost": [1] * 6 + [np.inf]}, "cost must be positive and finite"),
    (verify, {"intercept": [0] * 3}, "intercept must be a number or have shape [2]"),
    (verify, {"intercept": [0, np.nan]}, "intercept must be finite"),
    (verify, {"maximum": [0, 1]}, "maximum must be in 1..3, got 0"),
    (verify, {"maximum": [4, 1]}, "maximum must be in 1..3, got 4"),
    (verify, {"slope": np.inf}, "slope must be finite"),
    (verify, {"lookahead": 1}, "lookahead must be one of False, True"),
    (accept, {"lanes": 4097}, "target_logits must have 0 to 4096 lanes, got 4097"),
    (accept, {"depth": 65}, "target_logits must have 1 to 64 rows a lane, got 65"),
    (accept, {"width": 33}, "draft.candidates must have 1 to 32 candidates a position, got 33"),
    (accept, {"draft": certain_draft([[0]] * 2)}, "draft.tokens must have shape [L, 2]"),
    (accept, {"rows": [0, 1]}, "rows must be in 1..3, got 0"),
    (accept, {"top_p": 2}, "top_p must be in [0, 1], got 2"),
    (accept, {"repetition_penalty": 2}, "counts must be given with repetition_penalty"),
    (accept, {"uniforms": zeros(2, 2)}, "uniforms must have shape [L, 3]"),
]


@pytest.mark.parametrize(("op", "changes", "message"), REFUSALS, ids=[r[2] for r in REFUSALS])
def test_refuses_with_the_op_the_argument_and_the_limit(op, changes, message):
    with pytest.raises(ValueError, match=re.escape(f"{NAMES[op]}: {message}")):
        op(**changes)


@pytest.mark.parametrize(("op", "draws"), [(select, 2), (accept, 3)])
def test_refuses_bad_sampling_arguments(op, draws):
    uniforms = [[0.5] * draws] * 2
    for changes, message in [
        ({"temperature": 0.7}, "temperature must be 0 unless uniforms are given, got 0.7"),
        ({"temperature": [0, 1]}, "temperature must be 0 unless uniforms are given, got 1"),
        ({"temperature": floats([0, 1])}, "uniforms must be given"),
        ({"temperature": -1, "uniforms": uniforms}, "temperature must be finite and not negative"),
        ({"temperature": np.nan, "uniforms": uniforms}, "temperature must be finite"),
        ({"temperature": [1] * 3, "uniforms": uniforms}, "temperature must be a number or have"),
        ({"temperature": 1, "uniforms": [[1.0] * draws] * 2}, "uniforms must be in [0, 1), got 1"),
    ]:
        with pytest.raises(ValueError, match=re.escape(f"{NAMES[op]}: {message}")):
            op(**changes)
    op(temperature=floats([0, 0]))


def test_a_buffer_of_temperatures_needs_uniforms(put):
    with pytest.raises(ValueError, match="accept: uniforms must be given"):
        ops.accept(
            *put((floats([[[1], [1]]]), certain_draft([[0]]))), temperature=put(floats([0.0]))
        )


def test_refuses_wrong_types():
    with pytest.raises(TypeError, match="accept: draft must be a Draft, got tuple"):
        accept(draft=(1, 2, 3))
    with pytest.raises(TypeError, match="dflash2_select: logits must be float32 or"):
        select(logits=zeros(2, 3, 20, dtype="int32"))
    with pytest.raises(TypeError, match="dflash2_select: candidates must be an int"):
        select(candidates=16.0)
    with pytest.raises(TypeError, match="accept: out must be a tuple"):
        accept(out=select())


def test_refuses_a_result_that_overlaps_an_input():
    verdict = accept()
    with pytest.raises(ValueError, match="overlap"):
        accept(rows=verdict.keep, out=verdict)
