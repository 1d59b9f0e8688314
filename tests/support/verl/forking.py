"""Ray's workers, forked from a process that has imported verl. A launch has a dozen, and each import takes seconds.

python -m tests.support.verl.forking SOCKET          serves
python forking.py SOCKET SCRIPT ARGUMENTS...         is Ray's `py_executable`
"""

import json
import os
import runpy
import signal
import socket
import sys
import threading


def serve(address):
    listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    listener.bind(address)
    listener.listen()
    import transformers.models.llama.modeling_llama  # noqa: F401
    import verl.trainer.ppo.v1  # noqa: F401

    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while True:
        caller, _ = listener.accept()
        if os.fork() == 0:
            listener.close()
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            return become(caller)
        caller.close()


def become(caller):
    message, descriptors, _, _ = socket.recv_fds(caller, 2**17, 3)
    sys.argv, environment = json.loads(message)
    os.environ.clear()
    os.environ.update(environment)
    for number, descriptor in enumerate(descriptors):
        os.dup2(descriptor, number)
    # Ray ends a worker by the id of the process that it started.
    threading.Thread(target=lambda: (caller.recv(1), os._exit(1)), daemon=True).start()
    runpy.run_path(sys.argv[0], run_name="__main__")


def ask(address, arguments):
    server = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    server.connect(address)
    socket.send_fds(server, [json.dumps([arguments, dict(os.environ)]).encode()], [0, 1, 2])
    server.recv(1)


if __name__ == "__main__":
    ask(sys.argv[1], sys.argv[2:]) if sys.argv[2:] else serve(sys.argv[1])
