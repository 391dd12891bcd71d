"""moto's S3 as a process, with the same helpers as the rig's MinIO."""

import sys

from coordinator.rig.network import Subnet, answers
from coordinator.rig.s3 import S3Server

# The S3 application alone: moto's usual server guesses the service from each request.
SERVE = """
import sys
import threading
from moto.s3.responses import S3Response
from moto.server import create_backend_app
# moto checks If-None-Match and then writes, where S3 does both in one step.
lock, put_object = threading.Lock(), S3Response.put_object
def put_atomically(self):
    with lock:
        return put_object(self)
S3Response.put_object = put_atomically
# Without debug mode, whose reloader is a second process that would outlive this one.
create_backend_app("s3").run(sys.argv[1], int(sys.argv[2]), threaded=True, debug=False)
"""


class Moto(S3Server):
    """A moto S3 server process."""

    def __init__(self, directory):
        self._subnet = Subnet()
        super().__init__("moto", directory, self._subnet.host(1), self._subnet.port(), None)
        self.env["S3_IGNORE_SUBDOMAIN_BUCKETNAME"] = "true"

    def command(self):
        return [sys.executable, "-c", SERVE, self.host, str(self.port)]

    def ready(self):
        return answers(f"{self.url}/")

    def __exit__(self, *exc_info):
        self.kill()
        self._subnet.close()
