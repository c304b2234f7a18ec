import os
from pathlib import Path

import pytest
import tomllib


@pytest.fixture(scope="session", autouse=True)
def _entry_points(tmp_path_factory):
    """Stands for installing the checkout's package, and the platform that vLLM is tested on."""
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    groups = {**project["entry-points"], "vllm.platform_plugins": {"test": "cpu_plugin:platform"}}
    folder = tmp_path_factory.mktemp("site") / "railcast-0.dist-info"
    folder.mkdir()
    (folder / "METADATA").write_text("Name: railcast\nVersion: 0\n")
    with (folder / "entry_points.txt").open("w") as file:
        for group, points in groups.items():
            print(f"[{group}]", *(f"{n} = {it}" for n, it in points.items()), sep="\n", file=file)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(folder.parent), prepend=os.pathsep)
        patch.syspath_prepend(folder.parent)
        yield
