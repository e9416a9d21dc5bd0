import subprocess
import sys

from tests.support.coordinator import clean_environment
from tests.support.lanes import scripted
from tests.support.scripted_server import Http


def download(folder, model_page):
    """Fetch a model from a hub that has this one page."""
    with scripted("tgi") as hub:
        hub.pages["/api/models/some/model/revision/main"] = model_page
        return subprocess.run(
            [sys.executable, "-m", "worker.clients.demo.download", "some/model"],
            env=clean_environment(HF_ENDPOINT=hub.url, HF_HOME=folder),
            capture_output=True,
            text=True,
        )


def test_a_model_whose_files_cannot_be_listed_is_left_to_the_server(tmp_path):
    run = download(tmp_path, Http(200, {"id": "some/model", "sha": "a" * 40}))
    assert (run.returncode, run.stdout) == (0, ""), run.stderr
    assert "404 Not Found" in run.stderr


def test_a_model_that_does_not_exist_is_named(tmp_path):
    run = download(tmp_path, Http(404, headers={"X-Error-Code": "RepoNotFound"}))
    assert run.returncode == 1
    assert "Repository Not Found" in run.stdout
    assert "some/model" in run.stdout
