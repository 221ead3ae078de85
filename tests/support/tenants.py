"""A daemon with an admin, tenants that have workers, and no plans."""

import contextlib

from kvtier.wire.address import parse_address
from kvtier.wire.deadline import Deadline
from kvtier.wire.messages import to_json
from kvtier.wire.rpc.channel import Channel
from kvtier.wire.security.credentials import find_credentials
from tests.support.daemon import Daemon
from tests.support.kv import SPEC


def _token(tenant):
    return f"{tenant}-0123456789abcdef"


class TenantsDaemon(Daemon):
    def __init__(self, *tenants, **settings):
        super().__init__(**settings)
        roles = {"default": "admin"} | dict.fromkeys(tenants, "trusted")
        tokens = self.settings["tokens_file"] = self.folder / "tokens"
        tokens.write_text(
            "".join(f"{name} {role} {_token(name)}\n" for name, role in roles.items())
        )
        tokens.chmod(0o600)

    def call(self, request, response, seconds=60):
        credentials = find_credentials(_token("default"), None, None, None)
        with contextlib.closing(Channel(parse_address(self.address), credentials)) as channel:
            return to_json(channel.call(request, response, Deadline.after(seconds)))

    def of(self, tenant):
        return self.cache(SPEC, token=_token(tenant))
