"""Wheel, sdist and git installs work outside the checkout with only the declared dependencies."""

import shutil
import sys

import pytest

from kernelmill.toolchain.process import run_process
from support.command import EXAMPLES, ROOT

UV = [sys.executable, "-m", "uv"]


@pytest.fixture(scope="module")
def packages(tmp_path_factory):
    """The wheel is built from the sdist."""
    directory = tmp_path_factory.mktemp("dist")
    run_process([*UV, "build", "--python", sys.executable, "--out-dir", directory, ROOT])
    return {"wheel": next(directory.glob("*.whl")), "sdist": next(directory.glob("*.tar.gz"))}


@pytest.fixture(scope="module")
def bin_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("environment")
    run_process([*UV, "venv", "--python", sys.executable, directory])
    run_process([*UV, "pip", "install", "--python", directory, "-r", ROOT / "pyproject.toml"])
    return directory / "bin"


@pytest.mark.parametrize("kind", ["wheel", "sdist", "git"])
def test_installed_package_builds_and_verifies(
    kind, packages, bin_directory, tmp_path, monkeypatch
):
    if kind == "git" and not (ROOT / ".git").exists():
        pytest.skip("this is not a git checkout")
    monkeypatch.delenv("PYTHONPATH", raising=False)
    package = packages.get(kind, f"git+{ROOT.as_uri()}")
    pip = [sys.executable, "-m", "pip", "--python", bin_directory / "python"]
    run_process([*pip, "install", "--no-deps", "--force-reinstall", package])
    shutil.copy(EXAMPLES / "cortex_m" / "shapes.onnx", tmp_path)
    shutil.copy(EXAMPLES / "mobile_block.toml", tmp_path)

    def run_installed_cli(*arguments):
        return run_process([bin_directory / "kernelmill", *arguments], tmp_path)

    assert run_installed_cli("--cmake-dir").startswith(str(bin_directory.parent))
    run_installed_cli("build", "mobile_block.toml", "-o", "out")
    assert (tmp_path / "out/lib/libmobile_block.a").is_file()
    assert "1 of 1 passed" in run_installed_cli("verify", "shapes.onnx")
