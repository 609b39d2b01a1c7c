"""The real `transformers serve` answers the real OpenAI client with what `generate` gives."""

import json
import os
import signal
import sys

import psutil
import pytest

import strata

from helpers.servers import OFFLINE, STRATA, generated, serving, streamed_chat
from helpers.sources import texts

MESSAGES = [{"role": "user", "content": texts(1, words=12)[0]}]
WITHOUT_STRATA = """
import sys
sys.modules["strata"] = None  # makes `import strata` fail, in the model's process too
if __name__ == "__main__":
    from transformers.cli.transformers import main
    main()
"""


def converted(source, tmp_path, **keywords):
    (plan := tmp_path / "plan.json").write_text(
        json.dumps([["LOCAL", "GLOBAL"], ["LOCAL", "LOCAL"], ["GLOBAL", "LOCAL"]])
    )
    strata.convert_model(source, folder := tmp_path / "served", plan=plan, window=6, **keywords)
    return folder


@pytest.mark.parametrize("keywords", [{"key_bits": 8}, {"hosted": True}], ids=["own decoder, low-bit", "hosted"])
def test_strata_serve_streams_a_chat_on_loopback_and_stops_on_a_signal(source, tmp_path, keywords):
    folder = converted(source, tmp_path, **keywords)
    expected = generated(folder, MESSAGES)
    assert expected != generated(folder, MESSAGES, head_modes=None)
    (folder / "configuration_strata.py").write_text("raise SystemExit('the code in the folder ran')")
    command = [*STRATA, "serve", folder, "--engine", "transformers", "--device", "cpu"]
    with serving(command, tmp_path / "log", env=os.environ | OFFLINE) as (process, client):
        assert streamed_chat(client, folder, MESSAGES) == expected
        server = psutil.Process(process.pid)
        assert {connection.laddr.ip for connection in server.net_connections()} == {"127.0.0.1"}
        children = server.children()
    assert (process.returncode, psutil.wait_procs(children, timeout=60)[1]) == (-signal.SIGTERM, [])


def test_plain_transformers_serve_runs_a_folder_without_the_package(source, tmp_path):
    folder = converted(source, tmp_path)
    (script := tmp_path / "transformers_command.py").write_text(WITHOUT_STRATA)
    command = [sys.executable, script, "serve", folder, "--trust-remote-code", "--host", "127.0.0.1"]
    with serving(command, tmp_path / "log", env=os.environ | OFFLINE | {"HF_HOME": str(tmp_path)}) as (_, client):
        assert streamed_chat(client, folder, MESSAGES) == generated(folder, MESSAGES)
