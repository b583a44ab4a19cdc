"""Python runs this at start-up, since the launcher puts its folder on PYTHONPATH.

A program may start any Python, however old, so nothing here uses newer syntax than 2.7's.
"""

import os
import sys

if __name__ == "sitecustomize":
    folder = os.path.dirname(__file__)
    sys.path[:] = [entry for entry in sys.path if entry != folder]
    if sys.version_info >= (3, 10):  # noqa: UP036
        from importlib.util import module_from_spec, spec_from_file_location

        # By its path, as importing the package would import PyTorch.
        path = os.path.join(os.path.dirname(folder), "hook.py")
        spec = spec_from_file_location("_baracuda_torch_hook", path)
        assert spec and spec.loader
        hook = module_from_spec(spec)
        spec.loader.exec_module(hook)
        hook.install()

    # The module that this one hides. If there is none, Python expects the ImportError.
    del sys.modules["sitecustomize"]
    __import__("sitecustomize")
