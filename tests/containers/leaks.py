"""Searches what a recovery leaves in the open for the cluster's tokens and keys."""

import base64
import re

# Every private key in PEM, every age private key, and every token of a service account.
MARKERS = ("PRIVATE KEY-----", "AGE-SECRET-KEY-1", "eyJhbGciOiJSUzI1Ni")
_PEM_KEY = re.compile(r"-----BEGIN [A-Z ]*PRIVATE KEY-----\n(.*?)-----END", re.DOTALL)
_SAMPLE_ARGUMENTS = "while sleep 0.1; do cat /proc/[0-9]*/cmdline; done >> /root/arguments 2> /dev/null"
# What is searched on a host, and the command that prints it.
_PLACES = {
    "journald": "journalctl --no-pager --all",
    "pod logs": "find /var/log/pods -type f -exec cat {} +",
    "plan files": "cat *.json",
    "progress records": "find /var/lib/etcd-snapshot-coordinator/recovery -type f -exec cat {} +",
    "process arguments": "sort -zu arguments",
}


def spellings(secret):
    """The secret as it is, and as it looks at each of the three offsets in a longer base64 text."""
    encoded = (base64.b64encode(bytes(offset) + secret.encode()).decode() for offset in range(3))
    return [secret, *(text[4:-4] for text in encoded)]


def private_lines(text):
    """One line of each private key in the text. The first lines of an RSA key are its public half."""
    bodies = [body.split() for body in _PEM_KEY.findall(text)]
    return [lines[-2] if len(lines) > 3 else lines[0] for lines in bodies]


class LeakSearch:
    """Collects secrets and texts while a test runs, since the hosts that have them are destroyed."""

    def __init__(self):
        self.secrets = {marker: f"any {marker}" for marker in MARKERS}  # The name of each.
        self.texts = {}  # By kind of place.

    def add_text(self, place, text):
        self.texts[place] = f"{self.texts.get(place, '')}\n{text}"

    def watch(self, host):
        """Sample the arguments of the host's processes ten times a second, from now on."""
        host.sh(f"systemd-run --unit=arguments bash -c '{_SAMPLE_ARGUMENTS}'")

    def read(self, host):
        """Take note of the host's private keys, and of all that must not hold one."""
        keys = host.sh("grep -rh '' /etc/kubernetes/pki /var/lib/kubelet/pki")
        for data in host.sh("sed -n 's/.*client-key-data: //p' /etc/kubernetes/*.conf").split():
            keys += base64.b64decode(data).decode()
        self.secrets |= dict.fromkeys(private_lines(keys), f"a private key of {host.name}")
        for place, command in _PLACES.items():
            self.add_text(place, host.run(command).stdout)

    def found_in(self, text):
        """The names of the secrets that the text holds."""
        return {name for secret, name in self.secrets.items() if any(s in text for s in spellings(secret))}
