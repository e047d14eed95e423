"""The command line: parse, call the Python interface, print. PyTorch is imported only by a command that runs."""

import atexit
import gc
import io
import os
import sys
from collections.abc import Callable, Sequence

from cyclopts import App, CycloptsError, Parameter

from rnnkit.cli import commands
from rnnkit.cli.demo import demo
from rnnkit.cli.export import export, quantize
from rnnkit.cli.listen import listen
from rnnkit.cli.sample import sample
from rnnkit.cli.vectors import decode, nearest
from rnnkit.errors import Error

_COMMANDS: dict[str, Callable[..., None]] = {
    "demo": demo,
    "train": commands.train,
    "test": commands.evaluate,
    "predict": commands.predict,
    "listen": listen,
    "nearest": nearest,
    "decode": decode,
    "sample": sample,
    "info": commands.info,
    "inspect": commands.inspect,
    "export": export,
    "quantize": quantize,
}


def _app() -> App:
    app = App(
        name="rnnkit",
        help="Train and run recurrent networks fast on a CPU.",
        help_format="plaintext",
        exit_on_error=False,
        print_error=False,
        result_action="return_value",
        suppress_keyboard_interrupt=False,
        default_parameter=Parameter(negative_iterable=(), show_default=False),
    )
    for order, (name, function) in enumerate(_COMMANDS.items()):
        app.command(function, name=name, sort_key=order)
    return app


def _collect_rarely() -> None:
    """Spare the search for cycles among PyTorch's many objects, which took a third of a short command's time."""
    gc.set_threshold(2000, 20, 100)
    atexit.register(gc.freeze)


def main(arguments: Sequence[str] | None = None) -> None:
    """Run a command. A user's mistake exits with 2 and a message."""
    if arguments is None:  # the process is ours alone
        _collect_rarely()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")
    try:
        _app()(arguments)
        sys.stdout.flush()
    except (Error, CycloptsError) as error:
        print(f"rnnkit: {error}", file=sys.stderr)
        sys.exit(2)
    except ModuleNotFoundError as error:  # an install for prediction alone has no PyTorch
        print(f"rnnkit: this needs the package {error.name}: in rnnkit's folder, run pip install .", file=sys.stderr)
        sys.exit(2)
    except MemoryError:
        print("rnnkit: out of memory; use less data, or a lower --hidden or --batch-tokens", file=sys.stderr)
        sys.exit(2)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes again as it exits
        sys.exit(141)
    except KeyboardInterrupt:
        sys.exit(130)
