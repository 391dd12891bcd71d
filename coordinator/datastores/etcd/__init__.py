"""Talks to running etcd members over gRPC. Only this package and the rig import aetcd and grpc.

Start at `cluster`, which finds the members and prepares one for a snapshot, and `stream`, which reads that
snapshot. `watch` follows changes for the journal, and `health` reads a member's state and hash. `upkeep`
has the calls of `defrag`, and `locks` keeps them apart from snapshots. Only `temporary` writes keys, and it
can reach only an etcd of our own.
"""

import os

# Before gRPC loads: it would print handshake failures that we report ourselves, and we never fork into it.
os.environ.setdefault("GRPC_VERBOSITY", "NONE")
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
# Read sockets in the calling thread. Handing each piece over from gRPC's own pool costs a quarter more CPU.
os.environ.setdefault("GRPC_EXPERIMENTS", "-event_engine_client")
