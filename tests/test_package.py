import json
import shutil
import sys
import zipfile

import pytest

from tests.configs import FEW_SHAPES, TINY
from tests.programs import REPOSITORY, run


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """A clean copy, since building writes beside the sources."""
    copy = tmp_path_factory.mktemp("project")
    clutter = shutil.ignore_patterns("__pycache__", "*.egg-info")
    for name in ("src", "configs"):
        shutil.copytree(REPOSITORY / name, copy / name, ignore=clutter)
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(REPOSITORY / name, copy)
    return copy


@pytest.fixture(scope="module")
def wheel(project, tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, project)
    return next(folder.glob("*-py3-none-any.whl"))


def train_installed(source, folder):
    site = folder / "site"
    run(
        sys.executable,
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--no-build-isolation",
        "--target",
        site,
        source,
    )
    where = run(
        sys.executable,
        "-c",
        "import fusedet.configs as c; print(c.__file__)",
        cwd=folder,
        PYTHONPATH=site,
    )
    assert where.stdout.startswith(str(site))
    run(
        site / "bin" / "fusedet",
        "train",
        *TINY,
        *FEW_SHAPES,
        "run_dir=run",
        cwd=folder,
        PYTHONPATH=site,
    )
    return json.loads((folder / "run" / "metrics.json").read_text())


def test_the_wheel_is_complete(project, wheel):
    expected = {
        f"{package}/{path.relative_to(folder)}"
        for folder, package in (
            (project / "src/fusedet", "fusedet"),
            (project / "configs", "fusedet/configs"),
        )
        for path in folder.rglob("*")
        if path.is_file()
    }
    assert expected - set(zipfile.ZipFile(wheel).namelist()) == set()


@pytest.mark.slow
def test_an_installed_wheel_trains_on_the_fused_path(wheel, tmp_path):
    assert train_installed(wheel, tmp_path)["ops"] == "fused"


@pytest.mark.slow
def test_an_install_from_a_git_url_trains_on_the_fused_path(tmp_path):
    assert train_installed(f"git+{REPOSITORY.as_uri()}", tmp_path)["ops"] == "fused"
