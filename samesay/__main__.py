"""The samesay command's entry point."""

import gc
import signal
import sys


def run() -> int:
    # Importing JAX takes a second or two. Ctrl-C in that time should end the program, not print a traceback.
    if interruptible := signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    gc.disable()  # modules stay, so looking through them for garbage would only waste a fifth of the imports' time
    from samesay.cli.main import main

    gc.freeze()
    gc.enable()
    if not interruptible:
        return main()
    signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        return main()
    finally:
        signal.signal(signal.SIGINT, signal.SIG_DFL)


if __name__ == "__main__":
    sys.exit(run())
