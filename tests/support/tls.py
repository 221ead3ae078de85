"""Certificates, tokens and ports for tests of a daemon on loopback."""

import datetime
import ipaddress
import random
import shutil
import socket
import ssl
import tempfile
from pathlib import Path
from typing import NamedTuple

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

import kvtier
from kvtier.wire.address import parse_address
from kvtier.wire.deadline import Deadline
from kvtier.wire.messages import to_json
from kvtier.wire.rpc.channel import Channel
from kvtier.wire.security.credentials import find_credentials
from kvtier.wire.security.tls import check_identity, read_pem
from tests.support.daemon import Daemon


class Identity(NamedTuple):
    cert: Path
    key: Path


def _alternative_name(host):
    if host[0].isdigit():
        return x509.IPAddress(ipaddress.ip_address(host))
    return (x509.UniformResourceIdentifier if "://" in host else x509.DNSName)(host)


class SecretVolume:
    """A folder that is updated as a kubelet does it: all files at once, by a swap of `..data`."""

    def __init__(self, folder, files):
        self._folder, self._files = folder, {}
        folder.mkdir(exist_ok=True)
        self.update(files)

    def __truediv__(self, name):
        return self._folder / name

    def update(self, files):
        """Each value is a text, or a path to copy."""
        self._files |= {k: v if isinstance(v, str) else v.read_text() for k, v in files.items()}
        version, data = Path(tempfile.mkdtemp(prefix="..", dir=self._folder)), self / "..data"
        version.chmod(0o755)
        for name, text in self._files.items():
            (version / name).write_text(text)
        old = data.resolve() if data.exists() else None
        (self / "..data_tmp").symlink_to(version.name)
        (self / "..data_tmp").replace(data)
        for name in self._files:
            if not (self / name).is_symlink():
                (self / name).symlink_to(f"..data/{name}")
        if old:
            shutil.rmtree(old)


class Authority:
    def __init__(self, folder, name="authority"):
        self._folder = folder
        self._key = ec.generate_private_key(ec.SECP256R1())
        self._name = x509.Name.from_rfc4514_string(f"CN={name}")
        self.cert = self._write(name, self._name, self._key, (-1, 30), [], is_authority=True).cert

    def issue(self, name, hosts=("127.0.0.1", "localhost"), days=(-1, 30), password=None):
        names = list(map(_alternative_name, hosts))
        subject = x509.Name.from_rfc4514_string(f"CN={name}")
        key = ec.generate_private_key(ec.SECP256R1())
        return self._write(name, subject, key, days, names, password=password)

    def _write(self, name, subject, key, days, names, is_authority=False, password=None):
        start, end = (datetime.datetime.now(datetime.UTC) + datetime.timedelta(n) for n in days)
        serial = x509.random_serial_number()
        builder = x509.CertificateBuilder(self._name, subject, key.public_key(), serial, start, end)
        builder = builder.add_extension(x509.BasicConstraints(is_authority, None), critical=True)
        if names:
            builder = builder.add_extension(x509.SubjectAlternativeName(names), critical=False)
        files = Identity(self._folder / f"{name}.crt", self._folder / f"{name}.key")
        pem = serialization.Encoding.PEM
        files.cert.write_bytes(builder.sign(self._key, hashes.SHA256()).public_bytes(pem))
        lock = (
            serialization.BestAvailableEncryption(password)
            if password
            else serialization.NoEncryption()
        )
        files.key.write_bytes(key.private_bytes(pem, serialization.PrivateFormat.PKCS8, lock))
        return files


def read_identity(files):
    return check_identity(read_pem("cert", files.cert), read_pem("key", files.key))


def context_for(authority, identity=None):
    context = ssl.create_default_context(cafile=authority.cert)
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    if identity:
        context.load_cert_chain(*identity)
    return context


def free_port():
    """Below the ports that the kernel hands out, so that it stays free across a restart."""
    while True:
        port = random.SystemRandom().randrange(12_000, 32_000)
        with socket.socket() as probe:
            try:
                probe.bind(("127.0.0.1", port))
            except OSError:
                continue
        return port


class NetworkDaemon(Daemon):
    """Listens on a Unix socket and on loopback, with HTTP. `options` are its clients' defaults."""

    def __init__(self, options=None, **settings):
        super().__init__()
        self.unix = self.settings["listen"]
        self.tcp, self.http = (f"127.0.0.1:{free_port()}" for _ in range(2))
        self.settings |= {"listen": f"{self.unix},{self.tcp}", "http": self.http} | settings
        self.options = options or {}

    @property
    def address(self):
        return self.unix

    def client(self, **options):
        self._clients.append(kvtier.Client(**{"address": self.tcp} | self.options | options))
        return self._clients[-1]

    def close_clients(self):
        while self._clients:
            self._clients.pop().close()

    def call(self, request, response, seconds=60):
        channel = Channel(parse_address(self.unix), find_credentials(self.options.get("token")))
        try:
            return to_json(channel.call(request, response, Deadline.after(seconds)))
        finally:
            channel.close()
