"""What the scripts install, and the command that an installation gives. pip never runs."""

import shutil
import subprocess
import sys
import tomllib
from importlib.metadata import EntryPoint
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.fixture
def installs(tmp_path):
    """Runs scripts in a copy whose Python only notes its arguments. Returns the extras."""
    shutil.copytree(ROOT / "scripts", tmp_path / "scripts")
    for name in ("pyproject.toml", "constraints.txt"):
        shutil.copy(ROOT / name, tmp_path)
    python, calls = tmp_path / ".venv/bin/python", tmp_path / "calls"
    python.parent.mkdir(parents=True)
    python.write_text(f'#!/bin/sh\necho "$@" >>"{calls}"\n')
    python.chmod(0o755)

    def run(*scripts):
        calls.write_text("")
        for script in scripts:
            subprocess.run([tmp_path / "scripts" / script], check=True, capture_output=True)
        return [call.split()[-1] for call in calls.read_text().splitlines() if "--editable" in call]

    return run


def test_the_demo_installs_no_test_tools_and_the_tests_add_them(installs):
    assert installs("demo", "demo") == [".[local]"]
    assert installs("test", "demo", "test") == [".[dev]"]


def test_changed_constraints_install_again(installs, tmp_path):
    installs("test")
    with (tmp_path / "constraints.txt").open("a") as constraints:
        constraints.write("# Changed.\n")
    assert installs("demo", "test") == [".[local]", ".[dev]"]


def test_the_console_script_runs_the_commands(monkeypatch, capsys, tmp_path):
    scripts = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["scripts"]
    main = EntryPoint("inference-worker", scripts["inference-worker"], "console_scripts").load()
    missing = tmp_path / "missing.jsonl"
    monkeypatch.setattr(
        sys, "argv", ["inference-worker", "bench", "envelope", f"--outputs={missing}"]
    )
    assert main() == 2
    assert f"Cannot read {missing}" in capsys.readouterr().err


def test_the_command_the_changelog_and_the_manifests_name_one_release():
    command = [sys.executable, "-m", "worker", "--version"]
    version = subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()
    assert (ROOT / "CHANGELOG.md").read_text().split("\n## ")[1].startswith(f"{version}\n")
    assert f"newTag: {version}\n" in (ROOT / "deploy/kubernetes/kustomization.yaml").read_text()
