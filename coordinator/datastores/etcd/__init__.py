"""Talking to etcd members."""

import os

# Before gRPC loads: it would print handshake failures that we report ourselves, and we never fork into it.
os.environ.setdefault("GRPC_VERBOSITY", "NONE")
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
# Read sockets in the calling thread. Handing each piece over from gRPC's own pool costs a quarter more CPU.
os.environ.setdefault("GRPC_EXPERIMENTS", "-event_engine_client")
