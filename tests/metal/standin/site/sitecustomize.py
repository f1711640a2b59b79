"""Loads the stand-in Metal into a Python that was started with standin.environment()."""

import json
import os
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[4]))

from tests.metal import standin

_settings = json.loads(os.environ["METALRT_STANDIN"])
standin.load(_settings.pop("library"))
standin.play(**_settings)
