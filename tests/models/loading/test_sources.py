"""Paths and names on the hub."""

import shutil
from pathlib import Path

import huggingface_hub
import pytest

from metalrt import models
from metalrt.models._source import locate
from tests.models import checkpoints
from tests.models.checkpoints.editing import edit_folder
from tests.models.loading.support import assert_matches


@pytest.fixture
def hub(monkeypatch):
    """Stands in for the hub's client. `files` is the folder served, and `asked` the requests."""

    class Hub:
        files, asked = None, []

    def snapshot_download(repository, *, allow_patterns, **_):
        Hub.asked += allow_patterns
        if Hub.files is None:
            raise OSError("404 Client Error.\nRepository Not Found")
        return str(Hub.files)

    def hf_hub_download(repository, name):
        Hub.asked.append(name)
        return str(Hub.files / name)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot_download)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", hf_hub_download)
    return Hub


def test_a_split_gguf_on_the_hub(hub):
    hub.files = checkpoints.converted("qwen3_5_moe", "")
    assert_matches("owner/name:fused-00001-of-00002.gguf", "qwen3_5_moe")
    assert "fused-00002-of-00002.gguf" in hub.asked


def test_an_unknown_architecture_is_refused_before_its_weights_are_downloaded(hub, tmp_path):
    hub.files = edit_folder(checkpoints.tiny("llama"), tmp_path, model_type="rwkv7")
    with pytest.raises(ValueError, match="rwkv7"):
        models.load("owner/name")
    assert hub.asked == ["*.json", "*.jinja"]


def test_a_failed_download_is_one_line(hub):
    with pytest.raises(OSError, match=r"^owner/name: no such folder, .* Repository Not Found$"):
        locate("owner/name")


def test_a_folder_comes_before_a_name_on_the_hub(hub, tmp_path, monkeypatch):
    shutil.copytree(checkpoints.tiny("llama"), tmp_path / "owner" / "name")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    assert locate("owner/name").resolve() == locate("~/owner/name/").resolve()
    assert not hub.asked


@pytest.mark.parametrize(
    "source", ["", "name", "./a/b", "a/b.gguf", "a/b/c", "a/b:Q4", Path("a/b")]
)
def test_what_cannot_be_on_the_hub_is_not_looked_for_there(hub, source):
    with pytest.raises(FileNotFoundError, match="no such file or folder"):
        locate(source)
    assert not hub.asked
