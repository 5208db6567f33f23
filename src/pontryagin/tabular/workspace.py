"""The folder beside a run that holds its checkpoints until the finished run takes its place in one rename."""

import json
import shutil
from pathlib import Path

from pontryagin.errors import InputError
from pontryagin.files import write_json
from pontryagin.tabular.run_folder import REPORT, RUN_FILES, is_run


class Workspace:
    def __init__(self, output: Path) -> None:
        self.output = output.resolve()
        self.folder = self.output.parent / f"{self.output.name}.unfinished"
        self.finished = self.folder / "finished"
        self._marker = self.folder / "fit.json"
        self._shown = output

    def _occupied(self) -> bool:
        return self.output.is_file() or (self.output.is_dir() and any(self.output.iterdir()))

    def check(self, overwrite: bool, resume: bool) -> None:
        """Refuse early what `open` or `publish` could only do by destroying something."""
        if self._occupied() and not is_run(self.output):
            raise InputError(f"{self._shown} exists and is not a run folder. Choose another -o.")
        if self._occupied() and not (overwrite or resume):
            raise InputError(f"{self._shown} already holds a run. Choose another -o, or pass --overwrite.")
        if overwrite and self._occupied():
            names = sorted({path.name for path in self.output.iterdir()} - {*RUN_FILES, REPORT, ".DS_Store"})
            if names:
                raise InputError(f"Overwriting {self._shown} would delete your {names[0]} in it. Move that out first.")
        if self._marker.exists() and not (overwrite or resume):
            raise InputError(f"An unfinished fit of {self._shown} exists. Pass --resume to carry on, or --overwrite.")

    def open(self, fingerprint: str, resume: bool) -> None:
        if resume and self._marker.exists():
            if json.loads(self._marker.read_bytes())["fingerprint"] != fingerprint:
                raise InputError(
                    f"The unfinished fit of {self._shown} has other data or options. Repeat those, or drop --resume."
                )
            return
        self.discard()
        write_json({"fingerprint": fingerprint}, self._marker)

    def discard(self) -> None:
        """Remove what a fit writes here, and nothing else."""
        for name in ("finished", "replaced", "checkpoints"):
            shutil.rmtree(self.folder / name, ignore_errors=True)
        for file in (self._marker, *self.folder.glob(".fit.json.*.tmp")):
            file.unlink(missing_ok=True)
        if self.folder.is_dir() and not any(self.folder.iterdir()):
            self.folder.rmdir()

    def fresh_draft(self) -> Path:
        shutil.rmtree(self.finished, ignore_errors=True)
        return self.finished

    def publish(self, overwrite: bool) -> None:
        self.check(overwrite, resume=True)
        if self._occupied() and not overwrite:
            raise InputError(f"Another run has appeared at {self._shown}. Pass --resume --overwrite to replace it.")
        if self.output.exists():
            shutil.rmtree(self.folder / "replaced", ignore_errors=True)
            self.output.rename(self.folder / "replaced")
        self.finished.rename(self.output)
        self.discard()
