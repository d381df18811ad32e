"""``make gpu``, as far as a machine with no GPU can run it."""

import importlib
import os
import subprocess
import sys
import sysconfig
import tomllib
from pathlib import Path

import pytest
import torch
from packaging.requirements import Requirement

from support.pages import CHECKOUT


@pytest.fixture
def command(monkeypatch):
    monkeypatch.syspath_prepend(CHECKOUT / "benchmarks")
    return importlib.import_module("gpu")


def test_with_no_gpu_it_says_so_and_fails(command, monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert command.main() != 0
    assert "There is no GPU" in capsys.readouterr().out


def test_a_job_that_hangs_is_stopped_and_the_others_still_run(command):
    jobs = {
        "hangs": (0.001, ["-c", "import time; time.sleep(600)"]),
        "fails": (0.5, ["-c", "raise SystemExit(1)"]),
        "passes": (0.4, ["-c", ""]),
    }
    outcomes = command.run(jobs, 200, os.environ)
    assert list(outcomes.values()) == ["ran out of time", "failed", "passed"]


def test_it_fails_if_fxgraft_does_nothing(command):
    assert not command.is_in_use(os.environ | {"FXGRAFT_OPTIONS": "disable=chunking"}, "cpu")


def test_a_bare_checkout_works_where_neither_it_nor_importlib_metadata_is_installed(
    command, tmp_path
):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path], check=True)
    [site] = tmp_path.glob("lib/*/site-packages")
    for package in Path(sysconfig.get_path("purelib")).iterdir():
        if "fxgraft" not in package.name and "importlib_metadata" not in package.name:
            (site / package.name).symlink_to(package)
    script = command.IS_IN_USE.replace("DEVICE", "'cpu'")
    subprocess.run(
        [tmp_path / "bin/python", CHECKOUT / "benchmarks/bare.py", "-c", script], check=True
    )


@pytest.mark.parametrize("version", ["2.11.0a0+abc", "2.11.0+cu130", "2.17.0", "3.0.0"])
def test_pip_keeps_a_containers_torch(version):
    project = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]
    [wanted] = (r for r in map(Requirement, project["dependencies"]) if r.name == "torch")
    assert version in wanted.specifier
