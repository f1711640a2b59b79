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
        files, asked, revisions, is_online = None, [], set(), True
        failure = OSError("404 Client Error.\nRepository Not Found")

    def snapshot_download(repository, *, revision, allow_patterns, **_):
        Hub.asked += allow_patterns
        return hf_hub_download(repository, "", revision)

    def hf_hub_download(repository, name, revision):
        assert repository == "owner/name"
        Hub.asked += filter(None, [name])
        Hub.revisions.add(revision)
        if Hub.files is None:
            raise Hub.failure
        return str(Hub.files / name)

    def list_repo_files(repository, revision):
        if Hub.files is None or not Hub.is_online:
            raise Hub.failure
        return [str(path.relative_to(Hub.files)) for path in Hub.files.rglob("*.*")]

    for call in (snapshot_download, hf_hub_download, list_repo_files):
        monkeypatch.setattr(huggingface_hub, call.__name__, call)
    return Hub


@pytest.fixture
def ggufs(hub, tmp_path):
    """A repository as the makers of GGUF files lay them out."""
    hub.files = tmp_path
    (tmp_path / "Q8_0").mkdir()
    split = [f"Q8_0/m-Q8_0-0000{i}-of-00002.gguf" for i in (1, 2)]
    for name in ("m-BF16.gguf", "m-F16.gguf", "m-Q4_K_M.gguf", "m-Q4_K.gguf", *split):
        (tmp_path / name).touch()
    for name in ("config.json", "a-mmproj-F16.gguf", "imatrix.gguf"):
        (tmp_path / name).touch()


@pytest.mark.usefixtures("ggufs")
@pytest.mark.parametrize("is_online", [True, False])
@pytest.mark.parametrize(
    ("source", "file"),
    [
        ("owner/name:Q4_K_M", "m-Q4_K_M.gguf"),
        ("owner/name:q4_k", "m-Q4_K.gguf"),
        ("owner/name:F16", "m-F16.gguf"),
        ("hf.co/owner/name:Q8_0", "m-Q8_0-00001-of-00002.gguf"),
        ("hf.co/owner/name", "m-Q4_K_M.gguf"),
        ("https://huggingface.co/owner/name:latest", "m-Q4_K_M.gguf"),
    ],
)
def test_ggufs_by_the_names_that_llama_cpp_and_ollama_take(hub, source, file, is_online):
    hub.is_online = is_online
    assert locate(source).name == file


@pytest.mark.usefixtures("ggufs")
@pytest.mark.parametrize(
    ("source", "cause"), [("owner/name", "only GGUF files"), ("owner/name:Q3", "of type Q3")]
)
def test_a_repository_of_ggufs_lists_its_models(source, cause):
    files = "Q8_0/m-Q8_0-00001-of-00002.gguf, m-BF16.gguf, m-F16.gguf, m-Q4_K.gguf, m-Q4_K_M.gguf"
    with pytest.raises(FileNotFoundError, match=f"{cause}; give owner/name:FILE with .* {files}$"):
        locate(source)


@pytest.mark.parametrize("source", ["owner/name@refs/pr/1", "hf.co/owner/name@refs/pr/1"])
def test_a_folder_at_a_revision(hub, source):
    hub.files = checkpoints.tiny("llama")
    assert_matches(source, "llama")
    assert hub.revisions == {"refs/pr/1"}


def test_a_gated_repository_gives_the_hubs_own_advice(hub):
    from huggingface_hub.utils import hf_raise_for_status, httpx

    advice = "Access to model owner/name is restricted. Please log in."
    headers = {"X-Error-Code": "GatedRepo", "X-Error-Message": advice}
    request = httpx.Request("GET", "https://hub.invalid/owner/name/resolve/main/config.json")
    with pytest.raises(huggingface_hub.errors.GatedRepoError) as gated:
        hf_raise_for_status(httpx.Response(401, headers=headers, request=request))
    hub.failure = gated.value
    for source in ("owner/name", "owner/name:Q4_0"):
        with pytest.raises(OSError, match=advice):
            locate(source)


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
    "source", ["", "name", "./a/b", "a/b.gguf", "a/b/c", "~nosuchuser/x", Path("a/b")]
)
def test_what_cannot_be_on_the_hub_is_not_looked_for_there(hub, source):
    with pytest.raises(FileNotFoundError, match="no such file or folder"):
        locate(source)
    assert not hub.asked


@pytest.mark.parametrize("named", [False, True])
def test_a_prediction_head_in_a_subfolder_comes_if_the_config_names_it(hub, tmp_path, named):
    settings = {"mtp_file": "optiq/mtp.safetensors"} if named else {}
    hub.files = edit_folder(checkpoints.tiny("qwen3_5"), tmp_path, **settings)
    assert_matches("owner/name", "qwen3_5")
    assert ("optiq/mtp.safetensors" in hub.asked) == named
