"""The commands on a real CUDA GPU. Each patch that is made there is judged on the CPU, in fp32."""

import pytest
import torch
from deployed import chat, deployed_model, failures, messages, traffic
from plain import QUICK, chat_rows, colour_rows
from tiny import FAMILIES, MORE_FAMILIES, save_tiny, tiny_model, tiny_tokenizer
from tiny_gguf import write_gguf

import rasteer

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
BUDGET = {"max_kl": 1.0, "guard_tokens": 256}


@pytest.fixture(scope="module", params=["float32", "bfloat16", "float16"])
def on_gpu(request):
    return {"device": "cuda", "dtype": request.param}


@pytest.fixture(scope="module")
def deployed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("deployed")
    for part in deployed_model():
        part.save_pretrained(folder)
    return folder


def accuracy_on_cpu(folder, rows, patch):
    return rasteer.evaluate(folder, rows, patch=patch, split="all", device="cpu").accuracy


def right_colour(messages, reply):
    if messages[0]["content"] != "red or blue":
        return "Delhi"
    return "red" if messages[-1]["content"].endswith("yes") else "blue"


@pytest.mark.parametrize("family", FAMILIES | MORE_FAMILIES)
def test_every_family_writes_what_it_does_on_the_cpu_and_is_repaired_in_bf16(family, tmp_path):
    folder, rows = save_tiny(tmp_path, family), colour_rows(tiny_model(family), tiny_tokenizer(), 200)
    here, there = (
        rasteer.generate(folder, "x = 1", max_new_tokens=8, device=device, dtype="float32").text
        for device in ("cpu", "cuda")
    )
    assert there == here
    result = rasteer.repair(
        folder, rows, method="adapt", device="cuda", dtype="bfloat16", **BUDGET, cross_validate_below=0
    )
    assert result.repaired, result.message
    assert accuracy_on_cpu(folder, rows, result.patch) > accuracy_on_cpu(folder, rows, None) + 0.2


def test_a_gguf_file_in_ollama_s_store_writes_what_it_does_on_the_cpu(tmp_path):
    write_gguf(file := tmp_path / "sha256-0123", "Q4_0")
    here, there = (rasteer.generate(file, "x = 1", max_new_tokens=8, device=on) for on in ("cpu", "cuda"))
    assert there.text == here.text


def test_a_diagnosis_is_that_of_the_cpu(tmp_path):
    folder, rows = save_tiny(tmp_path, "llama"), colour_rows(tiny_model("llama"), tiny_tokenizer(), 30)
    here, there = (rasteer.diagnose(folder, rows, device=device) for device in ("cpu", "cuda"))
    assert there.scores.contribution == pytest.approx(here.scores.contribution, abs=1e-4)


def test_gains_are_fitted(on_gpu, tmp_path):
    folder, rows = save_tiny(tmp_path, "llama"), colour_rows(tiny_model("llama"), tiny_tokenizer(), 30)
    result = rasteer.repair(folder, rows, method="fit", **QUICK, **on_gpu)
    assert accuracy_on_cpu(folder, rows, result.patch) > accuracy_on_cpu(folder, rows, None) + 0.2


def test_a_bug_is_found_repaired_judged_and_exported(deployed, on_gpu, tmp_path):
    log, found, fix = traffic(hidden_cases=20), tmp_path / "found", tmp_path / "fix"
    rasteer.review(deployed, log, output=found, failures=failures(2), reviewer=right_colour, **on_gpu)
    result = rasteer.repair(deployed, found / "labels.jsonl", traffic=log, output=fix, **BUDGET, **on_gpu)
    assert accuracy_on_cpu(deployed, failures(20, seed=9), result.patch) >= 0.9
    assert rasteer.review(fix, reviewer=right_colour).ship != "no"
    for format in ("checkpoint", "lora"):
        assert rasteer.export(fix, format, tmp_path / format, device="cuda").verified
    assert rasteer.check(fix, **on_gpu).ship != "no"


@pytest.mark.parametrize("components", ["both", "heads"])  # Heads alone take the deep update.
def test_a_rule_is_learnt(deployed, on_gpu, components):
    def no_red_paris(output, question):
        return output in ("red", "blue") and not (output == "red" and "Paris" in question)

    rows = [chat(text) for text in messages(160, 7, "yes", "no", "no", "Paris")]
    rule = {"validate": no_red_paris, "mend": lambda output: "blue", "max_new_tokens": 8}
    result = rasteer.repair(deployed, rows, components=components, **rule, **BUDGET, **on_gpu)
    assert accuracy_on_cpu(deployed, failures(20, seed=9), result.patch) >= 0.9


def test_a_lora_rival_learns(on_gpu, tmp_path):
    result = rasteer.compare(
        save_tiny(tmp_path, "llama"), chat_rows(), rows=["lora-plain"], **BUDGET, **on_gpu
    )
    assert result["lora-plain"].test.accuracy > result.rows[0].test.accuracy
