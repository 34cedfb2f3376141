# An upgrade put these lines here, from /usr/share/ngnd/forward-import.py.
#
# This folder is ngnd 0.1.0, which is kept for its running processes until the next boot. It hides
# the installed release, which comes later on `sys.path`, so new programs are sent on to that.
import os
import sys

_folder = os.path.dirname(__file__)
_packages = os.path.dirname(_folder)
# The helper programs of 0.1.0 are run by their path, or put this folder's parent first.
if sys.path[0] != _packages and not sys.argv[0].startswith(f"{_folder}/"):
    with open(f"{_packages}/ngnd.pth") as _file:
        sys.path.insert(0, _file.read().strip())
    try:
        del sys.modules["ngnd"]
        __import__("ngnd")
    finally:
        del sys.path[0]
