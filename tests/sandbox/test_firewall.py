"""What a `public` network reaches. All packets stay within two network namespaces that the tests make."""

import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.support.evaluation import stored
from tests.support.processes import SHELLCAMP, background_process, wait_until
from tests.support.programs import fake_lan
from tests.support.services import PATH, lacking, need
from tests.support.tasks import passes_if, write_task

pytestmark = pytest.mark.heavy

HOST, ROUTER = "192.168.77.2", "192.168.77.1"
PRIVATE = ["10.9.0.1", "172.31.0.1", ROUTER, "169.254.169.254", "100.100.100.200", "nas.test"]
PIP, APT, PROXY = "pip.test:8080", "apt.test", "10.9.0.20:8080"
OTHER_PORTS = ["pip.test", "apt.test:8080", "10.9.0.20", fake_lan.NAMESERVER]
TARGETS = ["web.test", PIP, APT, PROXY, *OTHER_PORTS, *PRIVATE, HOST]
BY_DEFAULT = ["web.test", PIP, APT, PROXY]
# The second try binds the socket to the interface, which makes the kernel skip a route that refuses.
PROBE = f"""
for target in {" ".join(TARGETS)}; do
    curl -sfm 5 --noproxy '*' $target && echo $target
done
out=$(grep -oP '^\\w+(?=\\t00000000)' /proc/net/route)
for target in {HOST} {ROUTER}; do curl -sfm 1 --noproxy '*' --interface "if!$out" $target && echo bound; done
"""
PUBLIC = {"environment": {"network_mode": "public"}}


@pytest.fixture(scope="module")
def on_host(tmp_path_factory):
    """The command that runs a program on a made-up host, whose only link leads to `fake_lan`."""
    if os.getuid() != 0:
        lacking("only root can link network namespaces")
    need("ip", "nsenter", "slirp4netns")
    etc = tmp_path_factory.mktemp("etc")
    (etc / "apt").mkdir()
    (etc / "apt/sources.list").write_text(
        f"deb http://{APT}/debian stable main\n# deb http://nas.test/ old\n"
    )
    (etc / "pip.conf").write_text(f"[global]\nindex-url = http://user:secret@{PIP}/simple\n")
    (etc / "resolv.conf").write_text(f"nameserver {fake_lan.NAMESERVER}\n")
    with ExitStack() as stack:

        def namespace():
            argv = ["unshare", "--net", "--mount", sys.executable, fake_lan.__file__]
            process = stack.enter_context(subprocess.Popen(argv, stdout=subprocess.PIPE, env={"PATH": PATH}))
            stack.callback(process.kill)
            assert process.stdout.readline() == b"ready\n"
            return process.pid

        def enter(pid):
            return ["nsenter", f"--target={pid}", "--net", "--mount"]

        host, lan = namespace(), namespace()
        addresses = [*PRIVATE[:2], *PRIVATE[3:5], "10.9.0.20", fake_lan.NAMESERVER, *fake_lan.NAMES.values()]
        on_the_host = f"""
            ip link add wire type veth peer name wire netns {lan}
            ip address add {HOST}/24 dev wire; ip link set wire up
            ip route add default via {ROUTER}; echo 1 > /proc/sys/net/ipv4/ip_forward
            mount --bind {etc}/apt /etc/apt; mount --bind {etc}/resolv.conf /etc/resolv.conf
        """
        on_the_lan = f"""
            ip address add {ROUTER}/24 dev wire; ip link set wire up
            for address in {" ".join(addresses)}; do ip address add $address/32 dev lo; done
            ip route add default via {HOST}
        """
        for pid, script in ((host, on_the_host), (lan, on_the_lan)):
            subprocess.run([*enter(pid), "sh", "-ec", script], check=True, env={"PATH": PATH})
        variables = ["SHELLCAMP_ALLOW_INDEXES=", f"PIP_CONFIG_FILE={etc}/pip.conf", f"https_proxy={PROXY}"]
        yield lambda: [*enter(host), "env", f"--chdir={Path.cwd()}", *variables]


@pytest.fixture(scope="module")
def daemon(on_host):
    """The options of `env` that lead to a Docker daemon on the made-up host."""
    argv = [need("dockerd", "docker", "docker-compose"), "--iptables=false", "--bridge=none"]
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        Path(folder, "cli-plugins").mkdir()
        Path(folder, "cli-plugins/docker-compose").symlink_to(need("docker-compose"))
        argv += [f"--{option}={folder}/{option}" for option in ("data-root", "exec-root", "pidfile")]
        variables = [
            f"DOCKER_HOST=unix://{folder}/sock",
            f"DOCKER_CONFIG={folder}",
            f"SHELLCAMP_CACHE={folder}/c",
        ]
        with background_process(
            [*on_host(), *argv, f"--host=unix://{folder}/sock"], f"{folder}/log"
        ) as process:
            info = ["env", *variables, "docker", "info"]
            wait_until(lambda: process.poll() or not subprocess.run(info, capture_output=True).returncode)
            assert process.poll() is None, Path(folder, "log").read_text()
            yield variables


def reached(prefix, *options, solve=f"({PROBE}) > got", config=PUBLIC, **task):
    """Return the lines that a task left in the file `got`."""
    write_task("t", solve=f"{solve}; true", test=f"cat got; {passes_if('true')}", config=config, **task)
    images = ["--image", "base:1=host", "--image", "host-python=host", "--image", "python:3.13-slim=host"]
    argv = [
        *prefix,
        *SHELLCAMP,
        "eval",
        "t",
        "--agent",
        "oracle",
        "--out=out",
        "--set=rollout.retries=0",
        *images,
        *options,
    ]
    done = subprocess.run(argv, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    (rollout,) = stored("out")
    return rollout.scores[0].explanation.split()


def test_a_sandbox_and_its_build_reach_only_the_internet_and_the_hosts_indexes(on_host):
    need("buildah")
    files = {
        "environment/Dockerfile": "FROM base:1\nCOPY probe /\nRUN bash /probe > /built; true",
        "environment/probe": PROBE,
    }
    config = {"environment": {"network_mode": "public", "docker_image": ""}}
    solve = f"(cat /built; {PROBE}) > got"
    assert reached(on_host(), "--sandbox=native", solve=solve, files=files, config=config) == BY_DEFAULT * 2


def test_the_settings_open_more_and_less(on_host):
    hosts = f"sandbox.allow_hosts=['172.16.0.0/12', 'nas.test', '{fake_lan.NAMESERVER}:8080', '10.9.0.1:80']"
    options = "--sandbox=native", "--set", hosts, "--set", "sandbox.allow_indexes=false"
    assert reached(on_host(), *options) == ["web.test", "10.9.0.1", "172.31.0.1", "nas.test"]


def test_a_container_reaches_the_same_also_after_a_change_of_phase(on_host, daemon):
    gateway = "$(ip route | awk '/^default/ {print $3}')"
    solve = f"({PROBE}\ncurl -sfm 5 {gateway} && echo gateway; ip rule del priority 1 && echo changed) > got"
    config = {"agent": {"network_mode": "public"}}
    assert reached([*on_host(), *daemon], "--sandbox=docker", solve=solve, config=config) == BY_DEFAULT


def test_sidecars_and_the_proxy_of_an_allowlist_are_behind_the_firewall(on_host, daemon):
    compose = """
services:
  main:
    links: ["side:linked"]
  side:
    image: base:1
    hostname: named
    working_dir: /tmp
    volumes: ["./probe:/probe"]
    command: bash -c "bash /probe > seen; python3 -m http.server"
    healthcheck: {test: curl -s localhost:8000, interval: 0.5s, retries: 200}
"""
    files = {"environment/docker-compose.yaml": compose, "environment/probe": PROBE}
    config = PUBLIC | {"agent": {"network_mode": "allowlist", "allowed_hosts": ["web.test", "nas.test"]}}
    solve = """(curl -s side:8000/seen; curl -so /dev/null --noproxy '*' linked:8000 && echo linked
        for target in web.test nas.test; do curl -sfm 5 $target && echo $target; done) > got"""
    got = reached([*on_host(), *daemon], "--sandbox=docker", solve=solve, files=files, config=config)
    assert got == [*BY_DEFAULT, "linked", "web.test"]
