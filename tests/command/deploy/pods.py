"""Does a kubelet's part for a Kubernetes workload, with namespaces and the built command."""

import re
import shlex

from conftest import ROOT

DOCKERFILE = (ROOT / "deploy/docker/Dockerfile").read_text()
# A container runtime's default is too low for RDMA.
LOCKED_MEMORY = 64 << 10


class Pod:
    def __init__(self, workload, index, host, network):
        self.spec = workload["spec"]["template"]["spec"]
        (self.container,) = self.spec["containers"]
        self.name = f"{workload['metadata']['name']}-{index}"
        self.workload, self.index, self.host, self.network = workload, index, host, network
        self.address = network.address(host)

    def names(self):
        subdomain = self.spec.get("subdomain")
        return [f"{self.name}.{subdomain}", self.name] if subdomain else [self.name]

    def port(self, name):
        return {port["name"]: port["containerPort"] for port in self.container["ports"]}[name]

    def environment(self, secrets):
        fields = {"metadata.labels['apps.kubernetes.io/pod-index']": str(self.index)}
        indexed = self.workload["spec"].get("completionMode") == "Indexed"
        variables = {"JOB_COMPLETION_INDEX": str(self.index)} if indexed else {}
        for entry in self.container["env"]:
            match entry:
                case {"valueFrom": {"secretKeyRef": {"name": name, "key": key}}}:
                    variables[entry["name"]] = secrets[name][key]
                case {"valueFrom": {"fieldRef": {"fieldPath": path}}}:
                    variables[entry["name"]] = fields[path]
                case _:
                    variables[entry["name"]] = entry["value"]
        return variables

    def as_its_user(self):
        """The command prefix. As in Kubernetes, a user other than root loses added capabilities."""
        user, own = self.spec["securityContext"], self.container["securityContext"]
        assert (own["capabilities"]["drop"], own["allowPrivilegeEscalation"]) == (["ALL"], False)
        added = "".join(f",+{name.lower()}" for name in own["capabilities"].get("add", []))
        return (
            f"prlimit --memlock={LOCKED_MEMORY} setpriv --no-new-privs --bounding-set=-all{added} "
            f"--inh-caps=-all --reuid={user['runAsUser']} --regid={user['runAsGroup']} "
            f"--groups={user['fsGroup']}"
        ).split()

    def _mounts(self, folder):
        """The shell commands that give it its names, its volumes and a read-only root."""
        yield f"echo {self.name} >/proc/sys/kernel/hostname"
        yield f"mount --bind {shlex.quote(str(folder / 'hosts'))} /etc/hosts"
        claims = self.workload["spec"].get("volumeClaimTemplates", [])
        for mount in self.container.get("volumeMounts", []):
            assert mount["name"] in [claim["metadata"]["name"] for claim in claims]
            volume, path = shlex.quote(str(folder / self.name)), mount["mountPath"]
            yield f"install -d -m 2770 -g {self.spec['securityContext']['fsGroup']} {volume}"
            # So that the mount point is not made on the host.
            yield f"mount -t tmpfs none {path.rpartition('/')[0]}"
            yield f"mkdir {path} && mount --bind {volume} {path}"
        assert self.container["securityContext"]["readOnlyRootFilesystem"]
        yield "mount -o remount,bind,ro /"

    def start(self, commands, folder, secrets, arguments=None, **overrides):
        """`folder` has the file `hosts`, and keeps the volumes."""
        assert 'ENTRYPOINT ["/usr/bin/tensorferry"]' in DOCKERFILE
        env = self.environment(secrets) | overrides
        arguments = [
            re.sub(r"\$\((\w+)\)", lambda found: env[found[1]], word)
            for word in arguments or self.container["args"]
        ]
        script = "\n".join([*self._mounts(folder), 'exec "$@"'])
        prefix = self.network.on(self.host)["prefix"]
        prefix += ["unshare", "--mount", "--uts", "--ipc", "sh", "-ec", script, "sh"]
        return commands.start(*arguments, env=env, prefix=prefix + self.as_its_user(), cwd="/")

    def probe(self):
        """The HTTP statuses that its probes get."""
        probes = [value["httpGet"] for key, value in self.container.items() if "Probe" in key]
        return {
            self.network.get(self.host, f"{self.address}:{self.port(get['port'])}", get["path"])[0]
            for get in probes
        }


def selects(service, workload):
    labels = workload["spec"]["template"]["metadata"]["labels"]
    return service["spec"]["selector"].items() <= labels.items()


def write_hosts(folder, service, pods):
    """Stands in for the cluster's DNS. A Service with an address gets that of its one pod."""
    name, lines = service["metadata"]["name"], ["127.0.0.1 localhost"]
    for pod in pods:
        names = pod.names()
        if service["spec"].get("clusterIP") == "None":
            assert (selects(service, pod.workload), pod.spec["subdomain"]) == (True, name)
        elif selects(service, pod.workload):
            assert all(p["port"] == pod.port(p["targetPort"]) for p in service["spec"]["ports"])
            names.append(name)
        lines.append(" ".join([pod.address, *names]))
    (folder / "hosts").write_text("\n".join(lines) + "\n")
    (folder / "hosts").chmod(0o644)
