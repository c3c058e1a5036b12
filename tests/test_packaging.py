import tomllib

from tests.conftest import ROOT


def test_the_wheel_lists_every_folder():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    folders = {path.parent.relative_to(ROOT) for path in (ROOT / "mxfp4_mm").rglob("*.py")}
    linked = {"mxfp4_mm.strategies", "mxfp4_mm.examples"}
    names = {".".join(folder.parts).replace(".vllm.entry", "_vllm") for folder in folders}
    assert names | linked == set(listed)
