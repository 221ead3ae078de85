"""The Helm chart: what it renders and refuses, and a real daemon run as its pod says."""

import contextlib
import http.client
import json
import os
import ssl
import tomllib
from importlib.metadata import version

import pytest
import yaml
from kubernetes_validate import validate

from kvtier.core.units import parse_size
from tests.services.watch.sandbox import Sandbox, owned
from tests.support import s3
from tests.support.daemon import wait_until
from tests.support.monitoring import MONITORING, ROOT, alerts
from tests.support.tls import Authority, SecretVolume, context_for, free_port
from tests.support.watching import get

CHART = ROOT / "deploy/helm/kvtier"
IMAGE = {"image": {"repository": "registry.example/kvtier"}}
OPEN = {"allow_unauthenticated": True}
EVERYTHING = {
    "config": {"s3": "s3://bucket/prefix", "gpu_memory": "8GiB"},
    "secrets": {"tokens": "tokens", "tls": "tls", "aws": "aws", "directory": "123", "gateway": "7"},
    "mutualTls": True,
    "network": {"bind": "::", "hostNetwork": True},
    "podMonitor": {
        "enabled": True,
        "labels": {"release": "prometheus"},
        "serverName": "kvtier",
        "rules": (MONITORING / "alerts.yml").read_text(),
    },
    "resources": {"limits": {"cpu": "4"}},
    "user": 1000650000,
    "maxUnavailable": "10%",
    "imagePullSecrets": [{"name": "pull"}],
    "nodeSelector": {"nvidia.com/gpu.present": "true"},
    "runtimeClassName": "nvidia",
    "podLabels": {"team": "1"},
    "podAnnotations": {"note": "a: b"},
    "serviceAccountAnnotations": {"role": "kvtier"},
    "extraEnv": [{"name": "AWS_REGION", "value": "us-east-1"}],
    "extraVolumes": [{"name": "ca", "configMap": {"name": "ca"}}],
    "extraVolumeMounts": [{"name": "ca", "mountPath": "/etc/ca"}],
}


@pytest.fixture
def helm(run, tmp_path):
    def helm(*arguments, values, fails=False):
        (tmp_path / "values.yaml").write_text(yaml.safe_dump(IMAGE | values))
        # Neither command needs a cluster, and with this environment it could not find one.
        env = {"HOME": str(tmp_path)}
        return run("helm", *arguments, CHART, "-f", tmp_path / "values.yaml", fails=fails, env=env)

    return helm


@pytest.fixture
def render(helm):
    """Gives the chart's objects by kind, and the gateway's by `gateway KIND`."""

    def render(**values):
        text = helm("template", "kvtier", values=values).stdout
        return {
            "gateway " * one["metadata"]["name"].endswith("-gateway") + one["kind"]: one
            for one in yaml.safe_load_all(text)
            if one
        }

    return render


def pod_of(objects, kind="DaemonSet"):
    return objects[kind]["spec"]["template"]["spec"]


@pytest.mark.parametrize("values", [{"config": OPEN}, EVERYTHING], ids=["least", "everything"])
def test_it_passes_lint_and_kubernetes_schemas(helm, render, values):
    helm("lint", "--strict", values=values)
    objects = render(**values)
    for one in objects.values():
        if "monitoring.coreos.com" not in one["apiVersion"]:
            for kubernetes in ("1.28", "1.35"):
                validate(one, kubernetes, strict=True)
    pod = pod_of(objects)
    [container] = pod["containers"]
    assert container["image"] == f"registry.example/kvtier:{version('kvtier')}"
    assert {m["name"] for m in container["volumeMounts"]} == {v["name"] for v in pod["volumes"]}
    assert pod.get("hostIPC", False) == ("PrometheusRule" in objects) == (values is EVERYTHING)


def test_the_operators_objects_fit_the_pod_and_the_alerts(render):
    objects = render(**EVERYTHING)
    groups = objects["PrometheusRule"]["spec"]["groups"]
    assert {rule["alert"]: rule for group in groups for rule in group["rules"]} == alerts()
    monitor, template = objects["PodMonitor"]["spec"], objects["DaemonSet"]["spec"]["template"]
    assert monitor["selector"]["matchLabels"].items() <= template["metadata"]["labels"].items()
    [endpoint], [container] = monitor["podMetricsEndpoints"], template["spec"]["containers"]
    assert endpoint["port"] in [port["name"] for port in container["ports"]]
    labels = objects["gateway Deployment"]["spec"]["template"]["metadata"]["labels"]
    for selector in (
        objects["gateway PodMonitor"]["spec"]["selector"]["matchLabels"],
        objects["gateway Service"]["spec"]["selector"],
    ):
        assert selector.items() <= labels.items()
        assert not selector.items() <= template["metadata"]["labels"].items()
    assert not monitor["selector"]["matchLabels"].items() <= labels.items()
    assert "--http=[::]:7002" in container["args"]
    assert "1000650000" in template["spec"]["initContainers"][0]["command"]


@pytest.mark.parametrize("size", ["256GiB", "1.5 tb", "300G", "512Mi", 2**33, 0, "0"])
def test_the_memory_limit_holds_the_host_tier(render, size):
    [container] = pod_of(render(config=OPEN | {"host_memory": size}))["containers"]
    limit, request = (container["resources"][kind]["memory"] for kind in ("limits", "requests"))
    needed = (parse_size(str(size)) or 2**28) + 2 * 2**30
    assert limit == request
    assert needed <= parse_size(limit) < needed + 2**20


def test_each_drive_is_mounted_and_given_to_the_daemon(render):
    folders = ["/mnt/a/kvtier", "/mnt/b/kvtier"]
    pod = pod_of(render(config=OPEN, diskDirs=folders))
    [container], [first] = pod["containers"], pod["initContainers"]
    [flag] = (one for one in container["args"] if one.startswith("--disk-dirs="))
    drives = flag.partition("=")[2].split(",")
    on_node = {one["name"]: one.get("hostPath", {}).get("path") for one in pod["volumes"]}
    for mounts in (container["volumeMounts"], first["volumeMounts"]):
        mounted = {one["mountPath"]: on_node[one["name"]] for one in mounts}
        assert [mounted[drive] for drive in drives] == folders
    assert first["command"][-2:] == drives


def test_new_settings_restart_the_pods_and_new_tenants_do_not(render):
    def template(**config):
        return render(config=OPEN | config)["DaemonSet"]["spec"]["template"]

    assert template() == template(plans={"a": {}}, tenants={"b": {"plan": "a"}})
    assert template() != template(kv_ttl="1d")


@pytest.mark.parametrize(
    ("values", "named"),
    [
        ({"config": {}}, "secrets.tokens"),
        ({"image": {}}, "image.repository"),
        ({"secrets": {"tokens": "a"}}, "secrets.tls"),
        ({"secrets": {"directory": "a"}}, "config.s3"),
        ({"secrets": {"gateway": "a"}}, "network.remote"),
        ({"mutualTls": True}, "secrets.tls"),
        ({"clientRoles": ["acme admin jane"]}, "clientRoles needs mutualTls"),
        ({"clientRoles": ["acme jane"]}, "clientRoles"),
        ({"config": OPEN | {"host_memory": "lots"}}, "config.host_memory"),
        ({"config": OPEN | {"directory": "redis://:password@host"}}, "secrets.directory"),
        ({"config": OPEN | {"data-dir": "/a"}}, "data-dir"),
        ({"memoryOverhead": "100Mi"}, "512MiB"),
        ({"resources": {"limits": {"memory": "1Gi"}}}, "memoryOverhead"),
        ({"dataDir": "/run/kvtier/"}, "dataDir"),
        ({"dataDir": "/var"}, "dataDir"),
        ({"diskDirs": ["/run/kvtier"]}, "diskDirs"),
        ({"config": OPEN | {"disk_dirs": ["/mnt/a"]}}, "diskDirs"),
        ({"hostMemory": "1GiB"}, "hostMemory"),
        ({"podMonitor": {"rules": "alerts.yml"}}, "--set-file"),
    ],
)
def test_wrong_values_are_refused_by_name(helm, values, named):
    assert named in helm("template", values={"config": OPEN} | values, fails=True).stderr


class Kubelet:
    """Does for the rendered pod what a kubelet would."""

    def __init__(self, objects, secrets, machine, kind="DaemonSet"):
        self.pod, self._secrets = pod_of(objects, kind), secrets
        [self.container] = self.pod["containers"]
        self.volumes = {
            volume["name"]: owned(machine / volume["name"], 0, 0, 0o755)
            for volume in self.pod["volumes"]
        }
        self.sync(objects)
        self.sandbox = self._sandbox(self.container)

    def sync(self, objects):
        """Brings the volumes up to date with the ConfigMap and the Secrets."""
        for volume in self.pod["volumes"]:
            if "configMap" in volume:
                assert volume["configMap"]["name"] == objects["ConfigMap"]["metadata"]["name"]
                files, mode = objects["ConfigMap"]["data"], 0o644
            elif source := volume.get("secret"):
                secret, mode = self._secrets[source["secretName"]], source["defaultMode"]
                items = source.get("items", [{"key": key, "path": key} for key in secret])
                files = {item["path"]: secret[item["key"]] for item in items}
            else:
                continue
            written = SecretVolume(self.volumes[volume["name"]], files)
            for name in files:
                os.chown(written / name, 0, self.pod["securityContext"]["fsGroup"])
                (written / name).chmod(mode)

    def _value(self, variable):
        match variable:
            case {"valueFrom": {"secretKeyRef": {"name": name, "key": key}}}:
                return self._secrets[name][key]
            case {"valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}}:
                return "127.0.0.1"
        return variable["value"]

    def _sandbox(self, container):
        context = self.pod["securityContext"] | container["securityContext"]
        added = context["capabilities"].get("add", ())
        sandbox = Sandbox(context["runAsUser"], context["runAsGroup"], capabilities=added)
        for source in container.get("envFrom", ()):
            sandbox.env |= self._secrets[source["secretRef"]["name"]]
        sandbox.env |= {one["name"]: self._value(one) for one in container.get("env", ())}
        for mount in container["volumeMounts"]:
            assert "subPath" not in mount, "a kubelet would never update it"
            mounts = sandbox.readable if mount.get("readOnly") else sandbox.writable
            mounts[mount["mountPath"]] = self.volumes[mount["name"]]
        return sandbox

    def probe(self, kind):
        """Like a kubelet's, it has no token or certificate, and does not check the daemon's."""
        request = self.container[f"{kind}Probe"]["httpGet"]
        ports = {port["name"]: port["containerPort"] for port in self.container["ports"]}
        context = ssl._create_unverified_context() if request["scheme"] == "HTTPS" else None
        with contextlib.suppress(ConnectionError, http.client.HTTPException):
            address = f"127.0.0.1:{ports[request['port']]}"
            return get(address, request["path"], context=context).status == 200
        return False

    @contextlib.contextmanager
    def running(self):
        for container in self.pod["initContainers"]:
            self._sandbox(container).output(*container["command"])
        with self.sandbox.running(self.container["command"] + self.container["args"]) as daemon:
            wait_until(lambda: daemon.assert_alive() or self.probe("startup"), 60)
            assert self.probe("readiness")
            assert self.probe("liveness")
            yield daemon
            if hook := self.container.get("lifecycle"):
                self.stop_hook_said = self.sandbox.output(*hook["preStop"]["exec"]["command"])
        assert not self.probe("liveness")

    def worker(self, groups, **env):
        """As the chart's notes describe it, under a user of its own."""
        env["KVTIER_ADDRESS"] = "unix:///run/kvtier/kvtier.sock"
        mounts = {"/run/kvtier": self.volumes["socket"]}
        return Sandbox(2000, 2000, env, readable=mounts, groups=groups)


def on_loopback():
    ports = {f"{name}Port": free_port() for name in ("grpc", "bulk", "http")}
    return {"bind": "127.0.0.1"} | ports


def test_a_pod_serves_a_worker_in_its_group_and_keeps_kv_across_a_restart(render, machine):
    # Helm turns whole numbers into floats.
    config = {"host_memory": 2**25, "disk_size": 2**27, "queue_length": 5, "default_plan": "a"}
    config |= OPEN | {"plans": {"a": {"class": "paid"}}}
    objects = render(config=config, network=on_loopback())
    kubelet = Kubelet(objects, {}, machine)
    with kubelet.running() as daemon:
        assert kubelet.worker([10001]).restore() == {"host": 600}
        with pytest.raises(AssertionError, match="Permission denied"):
            kubelet.worker([]).restore()
        status = json.loads(kubelet.sandbox.output("kvtier-admin", "status", "--json"))
        assert status["tiers"]["host"]["capacity_bytes"] == 2**25
        assert not {"stream_bytes", "bulk_bytes"} & status["counters"].keys()
        assert '"level": "info"' in daemon.log
    with kubelet.running():
        assert kubelet.worker([10001]).restore() == {"disk": 600}
    deadline = tomllib.loads(objects["ConfigMap"]["data"]["kvtier.toml"])["shutdown_timeout"]
    assert kubelet.pod["terminationGracePeriodSeconds"] > deadline


def tls_secret(authority, identity):
    files = {"tls.crt": identity.cert, "tls.key": identity.key, "ca.crt": authority.cert}
    return {name: path.read_text() for name, path in files.items()}


@pytest.mark.parametrize("roles", [[], ["default admin Jane Doe"]], ids=["unnamed", "named"])
def test_a_pod_with_certificates_and_no_tokens(render, machine, tmp_path, roles):
    authority, network = Authority(tmp_path), on_loopback()
    own, jane = authority.issue("daemon", ["127.0.0.1", "kvtier"]), authority.issue("Jane Doe", [])
    values = {
        "config": {"host_memory": "32MiB"},
        "secrets": {"tls": "tls"},
        "mutualTls": True,
        "network": network,
        "podMonitor": {"enabled": True, "serverName": "kvtier"},
    }
    objects = render(clientRoles=roles, **values)
    kubelet = Kubelet(objects, {"tls": tls_secret(authority, own)}, machine)

    def status(path, identity):
        address = f"127.0.0.1:{network['httpPort']}"
        return get(address, path, context=context_for(authority, identity)).status

    with kubelet.running():
        assert kubelet.worker([10001]).restore() == {"host": 600}
        assert "host" in kubelet.sandbox.output("kvtier-admin", "status")
        assert (status("/metrics", own), status("/status", own)) == (200, 403)
        assert status("/status", jane) == (200 if roles else 403)
        if roles:
            upgraded = render(clientRoles=["default admin kvtier"], **values)
            assert upgraded["DaemonSet"] == objects["DaemonSet"]
            kubelet.sync(upgraded)
            wait_until(lambda: status("/status", jane) == 403)
            assert status("/status", own) == 200


def test_a_pod_with_every_secret_is_probed_scraped_and_drained(
    render, machine, endpoint, valkey, tmp_path
):
    authority = Authority(tmp_path)
    identity = authority.issue("daemon", ["127.0.0.1"])
    tokens = {role: f"{role}-0123456789abcdef" for role in ("admin", "monitor", "trusted")}
    secrets = {
        "tokens": {f"{role}-token": token for role, token in tokens.items()}
        | {"tokens": "".join(f"default {role} {token}\n" for role, token in tokens.items())},
        "tls": tls_secret(authority, identity),
        "directory": {"url": valkey.url},
        "aws": {"AWS_ACCESS_KEY_ID": s3.ACCESS_KEY, "AWS_SECRET_ACCESS_KEY": s3.SECRET_KEY},
    }
    network = on_loopback()
    objects = render(
        config={"host_memory": "32MiB", "s3": s3.fresh_url(), "s3_endpoint": endpoint},
        secrets={name: name for name in secrets},
        mutualTls=True,
        network=network,
        podMonitor={"enabled": True, "serverName": "127.0.0.1"},
    )
    kubelet = Kubelet(objects, secrets, machine)
    [scrape] = objects["PodMonitor"]["spec"]["podMetricsEndpoints"]

    def secret(reference):
        return secrets[reference["name"]][reference["key"]]

    tls = scrape["tlsConfig"]
    context = ssl.create_default_context(cadata=secret(tls["ca"]["secret"]))
    (tmp_path / "client.pem").write_text(secret(tls["cert"]["secret"]) + secret(tls["keySecret"]))
    context.load_cert_chain(tmp_path / "client.pem")
    with kubelet.running() as daemon:
        assert kubelet.worker([10001], KVTIER_TOKEN=tokens["trusted"]).restore() == {"host": 600}
        address, token = (
            f"127.0.0.1:{network['httpPort']}",
            secret(scrape["authorization"]["credentials"]),
        )
        assert "\nkvtier_sessions 1.0\n" in get(address, scrape["path"], token, context).text
        assert get(address, scrape["path"], None, context).status == 401
        wait_until(lambda: kubelet.sandbox.run("kvtier-admin", "cluster").returncode == 0)
        [node] = json.loads(kubelet.sandbox.output("kvtier-admin", "cluster", "--json"))["nodes"]
        assert node["address"] == f"127.0.0.1:{network['grpcPort']}"

        # With new Secrets and no restart, the probes, the scrape and the stop hook still work.
        secrets["tokens"] = {k: v.replace("-0123", "-4567") for k, v in secrets["tokens"].items()}
        renewed = Authority(tmp_path, "renewed")
        identity = renewed.issue("daemon", ["127.0.0.1"])
        secrets["tls"] = tls_secret(renewed, identity)
        kubelet.sync(objects)
        wait_until(lambda: "TLS files have changed" in daemon.log and ") has changed" in daemon.log)
        context, new_token = context_for(renewed, identity), secrets["tokens"]["monitor-token"]
        assert get(address, scrape["path"], token, context).status == 401
        assert get(address, scrape["path"], new_token, context).status == 200
        assert kubelet.probe("liveness")
    assert "Every history is in S3" in kubelet.stop_hook_said
    assert kubelet.pod["terminationGracePeriodSeconds"] > 60 + 25
    # A pod that comes back, as in an update, is in service again.
    with kubelet.running():
        wait_until(lambda: kubelet.sandbox.run("kvtier-admin", "cluster").returncode == 0)
        assert "serving" in kubelet.sandbox.output("kvtier-admin", "cluster")


def test_a_gateway_reaches_its_daemon_and_follows_its_keys(render, machine, tmp_path):
    def settings(key):
        backend = f'model = "m", url = "http://127.0.0.1:{engine}", daemon = "127.0.0.1:{daemon}"'
        return f'keys = {{{key} = "acme"}}\nbackends = [{{{backend}}}]\n'

    def status(key, path):
        with contextlib.suppress(ConnectionError):
            return get(f"127.0.0.1:{port}", path, key).status
        return None

    authority, network, port, engine = Authority(tmp_path), on_loopback(), free_port(), free_port()
    daemon, admin, trusted = network["grpcPort"], "a" * 32, "t" * 32
    tokens = {"admin-token": admin, "trusted-token": trusted}
    secrets = {
        "tokens": tokens | {"tokens": f"default admin {admin}\ndefault trusted {trusted}\n"},
        "tls": tls_secret(authority, authority.issue("daemon", ["127.0.0.1"])),
        "gateway": tls_secret(authority, authority.issue("gateway", [])),
    }
    secrets["gateway"] |= {"gateway.toml": settings("old"), "secret": "s" * 32}
    objects = render(
        config={"host_memory": "32MiB", "disk_size": 0},
        secrets={name: name for name in secrets},
        mutualTls=True,
        network=network | {"remote": True},
        gateway={"port": port, "processes": 1},
    )
    gateway = Kubelet(objects, secrets, machine, "gateway Deployment")
    with (
        Kubelet(objects, secrets, machine).running(),
        gateway.sandbox.running(gateway.container["command"] + gateway.container["args"]) as it,
    ):
        # Only a daemon that lets it act for the tenant can say that there is no such response.
        response = f"/v1/responses/resp_{'0' * 32}"
        wait_until(lambda: it.assert_alive() or status("old", response) == 404, 120)
        secrets["gateway"]["gateway.toml"] = settings("new")
        gateway.sync(objects)
        wait_until(lambda: status("old", "/v1/models") == 401, 120)
        assert status("new", "/v1/models") == 200
