from unittest.mock import Mock

import pytest
import requests
from huggingface_hub import errors

from worker.engine.model import files
from worker.runtime.exits import ConfigError, ExitError


def answered(kind):
    response = requests.Response()
    response.request = requests.Request()
    return kind("no", response=response)


@pytest.mark.parametrize(
    "cause, expected",
    [
        (errors.LocalEntryNotFoundError("no"), ExitError),
        (ConnectionRefusedError(), ExitError),
        (answered(errors.HfHubHTTPError), ExitError),
        (answered(errors.RepositoryNotFoundError), ConfigError),
        (answered(errors.GatedRepoError), ConfigError),
        (answered(errors.RevisionNotFoundError), ConfigError),
        (None, ConfigError),
    ],
)
def test_only_an_outage_of_the_hub_is_worth_a_restart(cause, expected, monkeypatch, tmp_path):
    error, transformers = OSError("no tokenizer in acme/connect-four"), Mock()
    error.__cause__, transformers.AutoTokenizer.from_pretrained.side_effect = cause, error
    monkeypatch.setattr(files, "_import_transformers", lambda: transformers)
    with pytest.raises(ExitError) as raised:
        files.load(str(tmp_path), None)
    assert type(raised.value) is expected
