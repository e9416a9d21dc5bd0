import os
import sys

from worker.cli import main

if __name__ == "__main__":
    # loguru would read LOGURU_LEVEL on import, and crash on a value that the settings can explain.
    os.environ["LOGURU_AUTOINIT"] = "False"
    sys.exit(main(sys.argv[1:]))
