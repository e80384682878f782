"""`python -m mlx_modops check`."""

import faulthandler
import signal
import sys

from mlx_modops._cli.command import main

if __name__ == "__main__":
    faulthandler.enable()  # so that a crash in a driver says which op it came from
    if hasattr(signal, "SIGPIPE"):
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # ends quietly under `| head`
    sys.exit(main())
