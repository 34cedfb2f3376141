"""Which variables a forked run can be given. See "Warm starts" in ngn-architecture(7)."""

from __future__ import annotations

import os
from collections.abc import Mapping

# The loader, the C library, OpenSSL or Python reads these once, as a process starts.
_STARTUP_PREFIXES = (
    *("PYTHON", "_PYTHON", "__PYVENV", "SETUPTOOLS_", "COVERAGE_", "OPENSSL_"),
    *("LD_", "GLIBC_", "MALLOC_", "GCONV_", "LANG", "LC_", "LOCPATH"),
)


def startup_variables(variables: Mapping[str, str]) -> dict[str, str]:
    """Those that would have no effect if they were set after a fork."""
    return {name: value for name, value in variables.items() if name.startswith(_STARTUP_PREFIXES)}


def start_alike(ours: Mapping[str, str], theirs: Mapping[str, str]) -> bool:
    """Whether two interpreters with these variables, in any two folders, start in the same way."""
    import_path = ours.get("PYTHONPATH") or "/"
    depends_on_folder = not all(map(os.path.isabs, import_path.split(":")))
    return startup_variables(ours) == startup_variables(theirs) and not depends_on_folder
