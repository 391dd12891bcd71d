"""Helpers that tests share: fake and faulty servers, ways to run the coordinator, and ways to check its work.

Each module's docstring says what it offers. Fixtures for the rig's servers are in `tests/conftest.py`.
"""

from tests.support.fault_proxy import FaultProxy
from tests.support.tcp_proxy import TcpProxy
from tests.support.waiting import async_wait_until, wait_until

__all__ = ["FaultProxy", "TcpProxy", "async_wait_until", "wait_until"]
