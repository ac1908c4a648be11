"""`tender run` puts this file first on PYTHONPATH, to start its probe in the job's Python."""

import os
import sys


def run_hidden_sitecustomize() -> None:
    """Runs the `sitecustomize` that this one stands in front of, as Python would have."""
    from importlib.machinery import PathFinder

    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [folder for folder in sys.path if os.path.abspath(folder) != here]
    spec = PathFinder.find_spec("sitecustomize", sys.path)
    if spec is not None and spec.loader is not None:
        from importlib.util import module_from_spec

        sys.modules["sitecustomize"] = module = module_from_spec(spec)
        spec.loader.exec_module(module)


try:
    # In a run inside a run, the inner probe comes first, and the variables are its own.
    if not hasattr(sys, "_tender_meter"):
        import _tender_probe

        _tender_probe.start()
except Exception:
    pass
run_hidden_sitecustomize()
