"""The command's process: `pontryagin`, `python -m pontryagin` or `torchrun -m pontryagin`."""

import gc

_OBJECTS_BETWEEN_COLLECTIONS = 20_000


def start() -> None:
    """Imports make a million objects that stay. Searching them for garbage takes a third of a start and an exit."""
    gc.freeze()
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    from pontryagin.cli.main import main

    try:
        main()
    finally:
        gc.freeze()


if __name__ == "__main__":
    start()
