"""Servers on 127.0.0.1, each in a process of its own."""

import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

import openai
from transformers import AutoModelForCausalLM, AutoTokenizer

from helpers.ports import reserved_port

STRATA = [sys.executable, "-P", "-c", "from strata.cli.main import main; main()"]
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_UPDATE_CHECK": "1"}
TOKENS = 24


def _wait_until_healthy(process, direct, address):
    while True:
        assert process.poll() is None, "The server ended before it answered."
        with suppress(ConnectionRefusedError), socket.create_connection(address):
            if direct.get("http://{}:{}/health".format(*address)).is_success:
                return
        time.sleep(0.2)


@contextmanager
def serving(command, log, **settings):
    """The process and a client, once `command --port N` is healthy. Its output goes to `log`, and into any failure."""
    with reserved_port() as port, log.open("w") as output:
        process = subprocess.Popen(
            [*map(str, command), "--port", str(port)], stdout=output, stderr=subprocess.STDOUT, **settings
        )
        direct = openai.DefaultHttpxClient(trust_env=False)  # whatever proxy the machine has
        url = f"http://127.0.0.1:{port}/v1"
        try:
            with openai.OpenAI(base_url=url, api_key="none", http_client=direct, max_retries=0) as client:
                _wait_until_healthy(process, direct, ("127.0.0.1", port))
                yield process, client
        except Exception as error:
            error.add_note(f"The server's exit status is {process.poll()}, and it wrote:\n{log.read_text()}")
            raise
        finally:
            process.send_signal(signal.SIGTERM)
            process.wait()


def _whole_characters(text):
    """A stream may hold back the bytes of an unfinished one."""
    return text.rstrip("\ufffd")


def streamed_chat(client, model, messages):
    """The greedy reply, which must come in several pieces."""
    stream = client.chat.completions.create(
        model=str(model), messages=messages, max_tokens=TOKENS, temperature=0, stream=True
    )
    pieces = [piece for chunk in stream if chunk.choices and (piece := chunk.choices[0].delta.content)]
    assert len(pieces) > 1, pieces
    return _whole_characters("".join(pieces))


def generated(folder, messages, **overrides):
    """The same from `generate`, in this process."""
    tokenizer = AutoTokenizer.from_pretrained(folder)
    inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    ids = AutoModelForCausalLM.from_pretrained(folder, **overrides).generate(**inputs, max_new_tokens=TOKENS)
    return _whole_characters(tokenizer.decode(ids[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))
