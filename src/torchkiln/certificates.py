"""Finds the certificate authorities that this machine trusts."""

import os
import re
import ssl
from pathlib import Path

import requests.utils

CA_VARIABLES = ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE")


def ca_bundle(*more_files: str | None) -> str:
    """Return one PEM bundle with every CA certificate that this machine trusts, and those in `more_files`."""
    files = [*more_files, *map(os.environ.get, CA_VARIABLES), ssl.get_default_verify_paths().openssl_cafile]
    files += [
        "/etc/ssl/certs/ca-certificates.crt",
        "/etc/pki/tls/certs/ca-bundle.crt",
        requests.utils.DEFAULT_CA_BUNDLE_PATH,
    ]
    text = "".join(Path(file).read_text("latin-1") for file in dict.fromkeys(files) if file and Path(file).is_file())
    # Drop duplicates, because the bundle is passed as a build secret, which is limited to 500 KB.
    found = re.findall(r"-----BEGIN CERTIFICATE-----(.+?)-----END CERTIFICATE-----", text, re.DOTALL)
    unique = {"".join(body.split()): body for body in found}
    return "".join(f"-----BEGIN CERTIFICATE-----{body}-----END CERTIFICATE-----\n" for body in unique.values())
