"""Two network namespaces, joined only to each other by a link of limited rate."""

import contextlib
import os
import subprocess

INTERFACE = "wire"


class NoNamespaces(Exception):
    pass


def _run(command):
    try:
        subprocess.run(command.split(), check=True, capture_output=True, text=True)
    except (OSError, subprocess.CalledProcessError) as error:
        reason = (getattr(error, "stderr", None) or str(error)).strip()
        raise NoNamespaces(
            f"`{command}` failed: {reason}\nShaping a link needs Linux, iproute2 and root. "
            "Without them, run this under torchrun to measure a real network."
        ) from None


@contextlib.contextmanager
def joined(gbits):
    """The names of two new namespaces, with `gbits` Gbit/s each way between them (0: no limit)."""
    names = [f"qcomm-{os.getpid()}-{side}" for side in range(2)]
    with contextlib.ExitStack() as cleanup:
        for name in names:
            _run(f"ip netns add {name}")
            cleanup.callback(_run, f"ip netns delete {name}")
        _run(f"ip -n {names[0]} link add {INTERFACE} type veth peer {INTERFACE} netns {names[1]}")
        for side, name in enumerate(names):
            _run(f"ip -n {name} address add 10.0.0.{side + 1}/30 dev {INTERFACE}")
            _run(f"ip -n {name} link set {INTERFACE} up")
            _run(f"ip -n {name} link set lo up")
            if gbits:
                # A burst passes at once, so keep it small: one 64 KiB offloaded packet, or 0.2 ms.
                burst = max(70_000, int(gbits * 25_000))
                limit = f"tbf rate {gbits}gbit burst {burst} latency 100ms"
                _run(f"tc -n {name} qdisc add dev {INTERFACE} root {limit}")
        yield names
