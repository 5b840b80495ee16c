import pytest

from gpucts.cli import main
from gpucts.known import recorded


@pytest.fixture
def no_shipped_defects():
    """Else every shipped defect would count as not tried in a made-up report."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(recorded, "shipped", dict)
        yield patch


@pytest.fixture
def gpucts(tmp_path, monkeypatch, capsys):
    """Runs a command in this process, in an empty folder, and returns all that it printed."""
    monkeypatch.chdir(tmp_path)

    def run(*words, status=0):
        returned = main(list(map(str, words)))
        printed = "".join(capsys.readouterr())
        assert returned == status, printed
        return printed

    return run
