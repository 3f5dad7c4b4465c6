"""The session's certificate authority, and the files through which commands trust it."""

import os
import re
import ssl
import tempfile
import warnings
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import certifi
import trustme
from cryptography import x509
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.serialization import pkcs12

from cake.config.paths import trace
from cake.core.sandbox.defaults import defaults
from cake.core.sandbox.paths import is_exposed, read_small
from cake.core.sandbox.policy import Policy

_CERTIFICATE = re.compile(rb"-----BEGIN CERTIFICATE-----[\w\s+/=]+-----END CERTIFICATE-----")
_SYSTEM_BUNDLES = ("/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt")
_BUNDLE_VARIABLES = (
    *("SSL_CERT_FILE", "CURL_CA_BUNDLE", "GIT_SSL_CAINFO", "REQUESTS_CA_BUNDLE", "PIP_CERT"),
    "CARGO_HTTP_CAINFO",
)
# Node's package managers drop all other authorities once their settings name a file.
_OVERRIDES = {"cafile": "npm_config_cafile", "httpscafilepath": "YARN_HTTPS_CA_FILE_PATH"}
_MAX_BUNDLE_BYTES = 1 << 23
_MAX_KEPT_CONTEXTS = 256


class SessionAuthority:
    """Its key stays in this process's memory. `folder` gets certificates only."""

    def __init__(self, policy: Policy, folder: Path) -> None:
        self._authority = trustme.CA(
            path_length=0, organization_name="cake", organization_unit_name=folder.name
        )
        self._contexts: dict[Sequence[str], ssl.SSLContext] = {}
        names = defaults("environment")["certificates"]
        named = [policy.environment.get(name, "") for name in names]
        routes = [trace(Path(path)) for path in named if os.path.isabs(path)]
        routes += policy.certificates
        # An authority that a command can plant must not vouch for a server that gets a token.
        safe = [route.end for route in routes if not is_exposed(route, policy.writable)]
        system = _certificates([ssl.get_default_verify_paths().openssl_cafile, *_SYSTEM_BUNDLES])
        system = system or _certificates([certifi.where()])
        self._trusted = [*system, *_certificates(safe)]
        self._trusted_folders = list(filter(os.path.isdir, safe))
        added = [*_certificates(route.end for route in routes), self._authority.cert_pem.bytes()]
        self.variables = _write_trust_files(policy, folder, system, added)
        """Make the usual clients trust it, besides whom they trusted before."""

    def toward_client(self, names: Sequence[str]) -> ssl.SSLContext:
        if names not in self._contexts:
            if len(self._contexts) >= _MAX_KEPT_CONTEXTS:
                self._contexts.clear()
            self._contexts[names] = self._issue(names)
        return self._contexts[names]

    @cached_property
    def toward_server(self) -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.set_alpn_protocols(["http/1.1"])
        for certificate in self._trusted:
            with suppress(ssl.SSLError):
                context.load_verify_locations(cadata=certificate.decode())
        for folder in self._trusted_folders:
            context.load_verify_locations(capath=folder)
        return context

    def _issue(self, names: Sequence[str]) -> ssl.SSLContext:
        leaf, password = self._authority.issue_cert(*names), os.urandom(32).hex().encode()
        key = serialization.load_pem_private_key(leaf.private_key_pem.bytes(), None)
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.set_alpn_protocols(["http/1.1"])
        # `ssl` takes a key only from a file, so the host's key passes through one, encrypted.
        locked = key.private_bytes(
            serialization.Encoding.PEM,
            serialization.PrivateFormat.PKCS8,
            serialization.BestAvailableEncryption(password),
        )
        with tempfile.NamedTemporaryFile(buffering=0) as file:
            file.write(locked + leaf.cert_chain_pems[0].bytes())
            context.load_cert_chain(file.name, password=password)
        return context


def _certificates(paths: Iterable[Path | str]) -> list[bytes]:
    """Nothing else that the files hold, such as a key."""
    texts = (read_small(path, _MAX_BUNDLE_BYTES) for path in set(map(os.path.realpath, paths)))
    return list(dict.fromkeys(each for text in texts for each in _CERTIFICATE.findall(text)))


def _write_trust_files(
    policy: Policy, folder: Path, system: list[bytes], added: list[bytes]
) -> dict[str, str]:
    bundle, extra, store = folder / "all.pem", folder / "added.pem", folder / "all.p12"
    everything = list(dict.fromkeys([*system, *added]))
    bundle.write_bytes(b"\n".join(everything))
    extra.write_bytes(b"\n".join(added))
    variables = dict.fromkeys(_BUNDLE_VARIABLES, str(bundle)) | {"NODE_EXTRA_CA_CERTS": str(extra)}
    keys = " ".join([*policy.environment, *policy.home_files.values()]).lower().replace("_", "")
    for key, name in _OVERRIDES.items():
        if re.search(rf"{key}\b", keys):
            spellings = [each for each in policy.environment if each.lower() == name.lower()]
            variables |= dict.fromkeys([name, *spellings], str(bundle))
    store.write_bytes(_java_store(everything))
    options = policy.environment.get("JAVA_TOOL_OPTIONS", "")
    variables["JAVA_TOOL_OPTIONS"] = f'"-Djavax.net.ssl.trustStore={store}" {options}'.strip()
    return variables


def _java_store(certificates: Iterable[bytes]) -> bytes:
    entries = []
    for number, text in enumerate(certificates):
        # Some old roots break a rule of the format, for which the library warns or refuses.
        with suppress(ValueError), warnings.catch_warnings(action="ignore"):
            certificate = x509.load_pem_x509_certificate(text)
            entries.append(pkcs12.PKCS12Certificate(certificate, b"%d" % number))
    return pkcs12.serialize_java_truststore(entries, serialization.NoEncryption())
