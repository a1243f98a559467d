"""The real llama-server, on a model whose replies are known: each byte is followed by one fixed byte."""

import os

import numpy as np
import pytest
from serving.fake import chat
from serving.llama_server import llama_server

from rasteer import InputError, evaluate
from rasteer.exporters.llama_cpp import VARIABLE, find_llama_cpp

gguf = pytest.importorskip("gguf")
pytestmark = pytest.mark.skipif(not os.environ.get(VARIABLE), reason=f"needs llama.cpp in {VARIABLE}")

WIDTH, END, FIRST_BYTE = 288, 2, 3
# After 1 it writes Yes, and ends. After 2 it writes No, and then exclamation marks for ever.
CHAINS = ("1Yes", "2No!!")


def write_model(file):
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    following = np.full(len(tokens), END)
    for chain in CHAINS:
        numbers = [FIRST_BYTE + byte for byte in chain.encode()]
        following[numbers[:-1]] = numbers[1:]
    embedding, output = np.eye(len(tokens), WIDTH), np.zeros((len(tokens), WIDTH))
    output[following, range(len(tokens))] = 1
    writer = gguf.GGUFWriter(file, "llama")
    writer.add_context_length(256)
    writer.add_block_count(1)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(WIDTH)
    writer.add_head_count(9)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("llama")
    writer.add_token_list(tokens)
    writer.add_token_types([2, 3, 3] + [6] * 256)
    writer.add_add_space_prefix(False)
    writer.add_chat_template("{% for m in messages %}{{ m.role }}:{{ m.content }}{% endfor %}")
    projections = ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down")
    tensors = {"token_embd": embedding, "output": output}
    tensors |= dict.fromkeys(("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"), np.ones(WIDTH))
    tensors |= {f"blk.0.{name}": np.zeros((WIDTH, WIDTH)) for name in projections}
    for name, tensor in tensors.items():
        writer.add_tensor(f"{name}.weight", tensor.astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def test_llama_server_s_replies_are_scored(tmp_path, monkeypatch):
    write_model(tmp_path / "bytes.gguf")
    monkeypatch.setenv("MY_KEY", "let-me-in")
    rows = [
        chat("1", "Yes", group="ends"),
        chat("2", "No", group="runs on"),
        chat("Say 1", "No", group="wrong"),
        chat("x" * 2000, "Yes", group="too long"),
        {"prompt": "a2", "answer": "No", "group": "raw", "split": "test"},
    ]
    with llama_server(find_llama_cpp(), "-m", tmp_path / "bytes.gguf", "--api-key", "let-me-in") as url:
        whole, prefix = (evaluate(url, rows, match=own, api_key_env="MY_KEY") for own in ("text", "prefix"))
        with pytest.raises(InputError, match="wants a key"):
            evaluate(url, rows)
    assert whole.groups == {"ends": 1, "runs on": 0, "wrong": 0, "raw": 1}
    assert prefix.groups == whole.groups | {"runs on": 1}
    assert (whole.group_failed, "context" in min(whole.failures)) == ({"too long": 1}, True)
    assert whole.served_model.endswith("bytes.gguf")
