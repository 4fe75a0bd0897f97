"""Tarry works outside the checkout."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.conftest import ROOT
from tests.support.rows import fix, jsonl, read_rows


def run(*command, **options):
    return subprocess.run(command, check=True, capture_output=True, text=True, **options)


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    folder = tmp_path_factory.mktemp("repository")
    shutil.copytree(ROOT, folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns(".*", "__pycache__", "*.egg-info"))
    for command in ("init", "add .", "-c user.name=test -c user.email=test@localhost commit -m all"):
        run("git", *command.split(), cwd=folder)
    return folder


def test_from_a_git_url_by_way_of_a_wheel(repository, tmp_path):
    pip = sys.executable, "-m", "pip"
    run(*pip, "wheel", "--no-deps", f"git+{repository.as_uri()}", cwd=tmp_path)
    run(*pip, "install", "--no-deps", "--target", "site", *tmp_path.glob("tarry-*.whl"), cwd=tmp_path)
    (tmp_path / "in.jsonl").write_bytes(jsonl([fix(0), fix(60, 51.21)]))
    environment = {name: value for name, value in os.environ.items() if not name.startswith("NUMBA_")}
    environment["PYTHONPATH"] = str(tmp_path / "site")
    command = "site/bin/tarry", "replay", "in.jsonl", "--out", "out"
    first, second = (run(*command, cwd=tmp_path, env=environment).stderr for _ in range(2))
    assert ("Compiling" in first, second) == (True, "")
    assert list((tmp_path / "site").rglob("*.nbi")), "it ran from the checkout"
    assert round(read_rows(tmp_path / "out" / "points.jsonl")[1]["step_m"]) == 1113
