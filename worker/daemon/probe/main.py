"""`python -m worker probe`."""

import argparse
import json

from msgspec.structs import asdict

from worker.daemon.main import run_with_settings
from worker.daemon.probe import sizing
from worker.daemon.settings import Settings
from worker.daemon.supervisor import server_for_a_command
from worker.daemon.worker import lanes_to_probe, make_pool
from worker.runtime.logs import without_credentials


def main(args: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m worker probe",
        description="Measure the longest request and the largest batch that each generation "
        "server takes. This can crash the server, so run it while it has no users.",
    )
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    as_json = parser.parse_args(args).json
    return run_with_settings(lambda settings: _probe(settings, as_json))


def _probe(settings: Settings, as_json: bool) -> None:
    with server_for_a_command(settings):
        lanes = lanes_to_probe(settings, make_pool(settings))
        results = sizing.probe_all(settings, lanes, afresh=True)
    if as_json:
        summary = {
            "max_length": min(result.max_length for result in results.values()),
            "batch_size": min(result.batch_size for result in results.values()),
            "replicas": [
                {"url": without_credentials(deployment.server.url)} | asdict(result)
                for deployment, result in results.items()
            ],
        }
        print(json.dumps(summary))
