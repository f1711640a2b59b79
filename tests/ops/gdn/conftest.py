import pytest


@pytest.fixture(autouse=True)
def _metal_mixes_both_forms(monkeypatch):
    """With "auto" only CUDA takes both forms in one call, and CI has only the stand-in Metal."""
    from metalrt.ops._gdn import chunked

    usual = chunked.pays_from

    def pays_from(target, rule, dtype):
        return 32 if target.kind == "metal" and target.has_matrix else usual(target, rule, dtype)

    monkeypatch.setattr(chunked, "pays_from", pays_from)
