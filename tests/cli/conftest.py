import json
import shlex

import pytest
from click.testing import CliRunner

from tilewright.cli import main


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs a command line in an empty folder, and insists on its exit status."""
    monkeypatch.chdir(tmp_path)

    def run(line, status=0):
        result = CliRunner().invoke(main, shlex.split(line), catch_exceptions=False)
        assert result.exit_code == status, result.output
        if "--json" in line:
            return [json.loads(text) for text in result.stdout.splitlines()]
        return result

    return run
