"""The choices that setup.py makes on Macs that differ from the cross build's."""

import pytest

from bridge.build import mac_environment


@pytest.mark.parametrize(
    ("environment", "machine", "platform"),
    [
        pytest.param({}, "arm64", "macosx-14.0-arm64", id="apple silicon"),
        pytest.param({}, "x86_64", "macosx-14.0-x86_64", id="rosetta"),
        pytest.param({"ARCHFLAGS": "-arch arm64"}, "x86_64", "macosx-14.0-arm64", id="cross"),
        pytest.param({"ARCHFLAGS": ""}, "arm64", "macosx-14.0-arm64", id="empty flags"),
        pytest.param({"MACOSX_DEPLOYMENT_TARGET": "10.9"}, "arm64", "macosx-14.0-arm64", id="old"),
        pytest.param({"MACOSX_DEPLOYMENT_TARGET": "15"}, "arm64", "macosx-15.0-arm64", id="new"),
    ],
)
def test_the_wheel_is_named_after_what_is_built(environment, machine, platform):
    _, version, processor = platform.split("-")
    assert mac_environment(environment, machine) == {
        "ARCHFLAGS": f"-arch {processor}",
        "MACOSX_DEPLOYMENT_TARGET": version,
        "_PYTHON_HOST_PLATFORM": platform,
    }


def test_a_universal_build_is_refused():
    with pytest.raises(SystemExit, match="one processor"):
        mac_environment({"ARCHFLAGS": "-arch arm64 -arch x86_64"}, "arm64")
