"""Joining a Ray cluster that is already running."""

from __future__ import annotations

import logging
import socket
import threading

import ray

from prefix_ledger.core.errors import Unreachable, UsageError

_SECONDS_TO_CONNECT = 10.0

_connecting = threading.Lock()


def connect_to_ray(address: str) -> None:
    """To HOST:PORT or `auto`, unless this process has a cluster. It never starts one."""
    with _connecting:
        if ray.is_initialized():
            return
        host, _, port = address.rpartition(":")
        if address != "auto" and not (host and "/" not in host and port.isdecimal() and 0 < int(port) < 2**16):
            raise UsageError("A Ray cluster's address is HOST:PORT of its head, or auto")
        try:
            if address != "auto":  # Ray itself would go on trying for many minutes
                socket.create_connection((host.strip("[]"), int(port)), _SECONDS_TO_CONNECT).close()
            # Even without log_to_driver, Ray prints a node's death to stdout, among the results. No option stops that.
            ray._private.worker._worker_logs_enabled = False
            ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
        except (OSError, RuntimeError, ValueError, ray.exceptions.RayError) as error:
            raise Unreachable(f"The Ray cluster at {address} cannot be joined: {error}") from error
