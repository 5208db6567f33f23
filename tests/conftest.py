from typing import ClassVar

import pytest
import torch

from pontryagin.training.run import Run

torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def float64():
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


class DrawnOnce(Run):
    """A run folder's curves take longer than a small fit, so each kind of history is drawn only the first time."""

    pictures: ClassVar = {}

    def plot(self, path):
        if (kind := frozenset(name for name, column in self.history.items() if any(column))) not in self.pictures:
            super().plot(path)
            self.pictures[kind] = path.read_bytes()
        path.write_bytes(self.pictures[kind])


@pytest.fixture
def command(capsys, tmp_path, monkeypatch):
    """Runs `pontryagin` in a scratch folder. Returns standard output or, with `fails`, the one line of the error."""
    from pontryagin.cli.main import main

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("pontryagin.tabular.run_folder.Run", DrawnOnce)

    def run(*arguments, fails=False):
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        out, err = capsys.readouterr()
        assert stop.value.code == int(fails), err
        assert not fails or (err.startswith("error: ") and err.count("\n") == 1)
        return err if fails else out

    return run
