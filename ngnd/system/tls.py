"""The TLS settings of every client: HTTP and SMTP."""

from __future__ import annotations

import ssl


def client_context(*, with_bundle: bool = True) -> ssl.SSLContext:
    """A context that checks a server's name and certificate against the host's roots.

    From the folder of roots OpenSSL reads only the one that it needs; from the bundle, all.
    """
    folder = None if with_bundle else ssl.get_default_verify_paths().capath
    context = ssl.create_default_context(capath=folder)
    # Python 3.13 refuses a root without optional extensions, such as one that `openssl req -x509`
    # makes. The host's other programs accept it once it is installed.
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    return context
