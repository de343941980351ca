"""The real command line, on a wrong clock."""

import runpy

from chaos import child

if __name__ == "__main__":
    child.begin()
    runpy.run_module("holdkeeper", run_name="__main__")
