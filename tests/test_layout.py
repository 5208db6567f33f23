import ast
import subprocess
import sys
from pathlib import Path

import pontryagin as pt

FOLDERS = ["control", "maximisers", "models", "optim", "data", "analysis", "report", "training", "studies", "cli"]
PACKAGE = Path(pt.__file__).parent


def imports(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            yield from [node.module] if isinstance(node, ast.ImportFrom) else [alias.name for alias in node.names]


def test_each_folder_imports_only_those_above_it():
    assert {path.parent.name for path in PACKAGE.glob("*/*.py")} == set(FOLDERS)
    for place, folder in enumerate(FOLDERS):
        for file in (PACKAGE / folder).glob("*.py"):
            for name in imports(file):
                package, *inner = name.split(".")
                if package == "pontryagin":
                    assert inner[0] in FOLDERS[: place + 1], (file, name)
                elif place < 4:
                    assert package in {"torch", "safetensors", *sys.stdlib_module_names}, (file, name)


def test_importing_loads_no_table_plotting_or_command_line_library():
    code = "import sys, pontryagin; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {"pandas", "pyarrow", "matplotlib", "typer", "rich", "sklearn", "scipy"} & set(loaded)


def test_every_public_name_is_in_the_reference():
    reference = (Path(__file__).parent.parent / "docs" / "reference.md").read_text()
    for module in (pt, pt.analysis):
        assert [name for name in module.__all__ if getattr(module, name) is None or name not in reference] == []
