"""Servers on 127.0.0.1, each in a process of its own."""

import signal
import socket
import subprocess
import time
from contextlib import contextmanager, suppress

import openai


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        return taken.getsockname()[1]


@contextmanager
def serving(command, log, **settings):
    """The process and a client, once `command --port N` listens. Its output goes to the file `log`."""
    port = free_port()
    with log.open("w") as output:
        process = subprocess.Popen(
            [*map(str, command), "--port", str(port)], stdout=output, stderr=subprocess.STDOUT, **settings
        )
    try:
        while True:
            assert process.poll() is None, log.read_text()
            with suppress(ConnectionRefusedError), socket.create_connection(("127.0.0.1", port)):
                break
            time.sleep(0.2)
        direct = openai.DefaultHttpxClient(trust_env=False)  # whatever proxy the machine has
        with openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", http_client=direct) as client:
            yield process, client
    finally:
        process.send_signal(signal.SIGTERM)
        process.wait()


def streamed_chat(client, model, messages, tokens):
    """The greedy reply's pieces."""
    stream = client.chat.completions.create(
        model=str(model), messages=messages, max_tokens=tokens, temperature=0, stream=True
    )
    return [piece for chunk in stream if chunk.choices and (piece := chunk.choices[0].delta.content)]
