"""Nothing here imports metalrt at the top, since the stand-in Metal has to be loaded first."""

import pytest


@pytest.fixture(scope="module")
def poet(tmp_path_factory):
    """A server under Qwen3.5's template, whose model thinks "Hm" and then says one line."""
    from tests.server.support import reciter, serving

    answer = "Hm\n</think>\n\nLow water, café 🦙."
    folder = reciter(tmp_path_factory.mktemp("poet"), "xml", answer)
    with serving(folder, "--sequences=2", "--context=16384") as served:
        served.folder = folder
        yield served
