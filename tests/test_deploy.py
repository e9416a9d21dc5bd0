"""The deployment files are valid, and agree with the code. No container is run."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from tests.support.coordinator import coordinator
from tests.support.programs import require
from worker.coordinator.settings import CoordinatorSettings
from worker.daemon.metrics import WorkerMetrics
from worker.daemon.settings import Settings

ROOT = Path(__file__).parents[1]
DEPLOY = ROOT / "deploy"
UNIT = (DEPLOY / "systemd/inference-worker@.service").read_text()
COMPOSE = yaml.safe_load((DEPLOY / "compose.yaml").read_text())["services"]["worker"]
ALERTS = DEPLOY / "prometheus/alerts.yaml"
SCALED_OBJECT = DEPLOY / "kubernetes/autoscaling/scaled-object.yaml"
FOR_LIBRARIES = {"PATH", "HF_HOME", "HF_TOKEN", "XDG_CACHE_HOME", "PYTHONUNBUFFERED"}


def run(*command):
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    assert done.returncode == 0, done.stdout
    return done.stdout


def in_venv(program):
    return Path(sys.executable).with_name(program)


def pod(name):
    documents = yaml.safe_load_all((DEPLOY / f"kubernetes/{name}/deployment.yaml").read_text())
    return next(documents)["spec"]["template"]["spec"]


def variables(name):
    return {entry["name"]: entry["value"] for entry in pod(name)["containers"][0]["env"]}


@pytest.mark.parametrize("source", sorted(DEPLOY.glob("systemd/*")), ids=lambda path: path.name)
def test_the_units_are_valid(source, tmp_path):
    unit = tmp_path / source.name.replace("@", "@0")
    unit.write_text(re.sub(r"(?<=ExecStart=)\S+", "/bin/true", source.read_text()))
    assert unit.name not in run(require("systemd-analyze"), "verify", "--man=no", unit)


def test_the_manifests_build_and_match_the_kubernetes_schemas(tmp_path):
    built = tmp_path / "built.yaml"
    built.write_text(run(require("kubectl"), "kustomize", DEPLOY / "kubernetes"))
    report = run(in_venv("kubernetes-validate"), "--strict", built)
    assert report.count("INFO") == len(list(yaml.safe_load_all(built.read_text()))) > 5
    assert "ScaledObject" in run(require("kubectl"), "kustomize", SCALED_OBJECT.parent)


def test_the_gateway_route_replaces_the_ingress_and_leads_to_the_service(tmp_path):
    folder = shutil.copytree(DEPLOY / "kubernetes", tmp_path / "kubernetes")
    root = folder / "kustomization.yaml"
    root.write_text(root.read_text().replace("# components:", "components:"))
    built = yaml.safe_load_all(run(require("kubectl"), "kustomize", folder))
    specs = {(each["kind"], each["metadata"]["name"]): each["spec"] for each in built}
    assert ("Ingress", "coordinator") not in specs
    [backend] = specs["HTTPRoute", "coordinator"]["rules"][0]["backendRefs"]
    assert backend["port"] == specs["Service", backend["name"]]["ports"][0]["port"]


def test_the_alerts_fire_when_they_should():
    tests = ALERTS.with_name("alerts_test.yaml")
    assert "SUCCESS" in run(require("promtool"), "test", "rules", tests)


def test_the_dockerfile_passes_hadolint():
    assert run(in_venv("hadolint"), ROOT / "Dockerfile") == ""


def test_the_alert_rules_and_the_autoscalers_query_pass_promtool(tmp_path):
    query = yaml.safe_load(SCALED_OBJECT.read_text())["spec"]["triggers"][0]["metadata"]["query"]
    rule = tmp_path / "rule.yaml"
    rule.write_text(
        yaml.dump({"groups": [{"name": "a", "rules": [{"record": "a", "expr": query}]}]})
    )
    assert run(require("promtool"), "check", "rules", ALERTS, rule).count("SUCCESS") == 2


def test_every_metric_that_they_name_exists():
    with coordinator() as hub:
        hub.worker()
        exposed = set(re.findall(r"^coordinator_\w+", hub.get("/metrics").text, re.MULTILINE))
    exposed |= {
        sample.name for family in WorkerMetrics().registry.collect() for sample in family.samples
    }
    text = ALERTS.read_text() + SCALED_OBJECT.read_text()
    named = set(re.findall(r"\b(?:worker|coordinator)_\w+", text))
    assert named and named <= exposed


@pytest.mark.parametrize(
    "kind, given",
    [
        (Settings, dict(re.findall(r"^(?:Environment|LoadCredential)=(\w+)[=:](.*)", UNIT, re.M))),
        (Settings, COMPOSE["environment"]),
        (Settings, variables("worker")),
        (
            CoordinatorSettings,
            dict(re.findall(r"\b([A-Z_]+)=(\S+)", (ROOT / "Dockerfile").read_text())),
        ),
        (CoordinatorSettings, variables("coordinator")),
    ],
    ids=["systemd", "compose", "worker pod", "image", "coordinator pod"],
)
def test_every_variable_is_a_setting_with_a_valid_value(kind, given):
    assert given
    settings = {
        name.removesuffix("_FILE").lower(): value
        for name, value in given.items()
        if name not in FOR_LIBRARIES
    }
    assert settings.keys() <= kind.model_fields.keys()
    kind(**{name: value for name, value in settings.items() if not value.startswith("${")})


def test_each_supervisor_waits_longer_than_the_drain():
    unit = dict(re.findall(r"(TimeoutStopSec|DRAIN_TIMEOUT)=(\d+)", UNIT))
    grace = "terminationGracePeriodSeconds"
    for patience, drain in [
        (unit["TimeoutStopSec"], unit["DRAIN_TIMEOUT"]),
        (COMPOSE["stop_grace_period"].rstrip("s"), COMPOSE["environment"]["DRAIN_TIMEOUT"]),
        (pod("worker")[grace], variables("worker")["DRAIN_TIMEOUT"]),
        (pod("coordinator")[grace], variables("coordinator")["COORDINATOR_DRAIN_TIMEOUT"]),
    ]:
        assert int(patience) >= int(drain) + 10
