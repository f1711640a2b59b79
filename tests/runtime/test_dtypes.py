import re

import numpy as np
import pytest

from metalrt import _dtypes
from metalrt._shading import files


def test_the_table_is_in_the_order_of_the_shaders_enum():
    (names,) = re.findall(r"enum Dtype \{(.*?)\}", files.read("common/operand.h"))
    assert names.lower().replace(",", "").split() == list(_dtypes.NAMES)


@pytest.mark.parametrize("name", _dtypes.NAMES)
def test_every_dtype_survives_a_strided_copy_and_dlpack(dev, name):
    values = np.arange(24).reshape(4, 6).astype(_dtypes.to_numpy(name))
    target = dev.zeros((6, 4), name)
    target.copy_from(dev.array(values).swapaxes(0, 1))
    assert target.numpy().tobytes() == values.T.tobytes()
    if dev.kind == "cpu":
        assert dev.wrap(type("Other", (), _dlpack_of(target))()).dtype == values.dtype


def _dlpack_of(buffer):
    return {name: getattr(buffer, name) for name in ("__dlpack__", "__dlpack_device__")}
