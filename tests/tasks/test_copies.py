"""What counts as the same prompt, and which prompts are held out."""

import pytest

from rasteer.tasks import Prompt
from rasteer.tasks.copies import is_held_out, near_copy_key


@pytest.mark.parametrize(
    ("first", "second", "same"),
    [
        ("ping 17", "Ping  204!", True),
        ("order A7-19f is late, ann@mail.example", "order 55 is late bo@post.example", True),
        ("paid 3.50 on 3/4/2021", "paid 12 on 2020-01-02", True),
        ("订单123到了吗", "订单98到了吗\uff1f", True),
        ("订单123到了吗", "退款123到了吗", False),
        ("weather in Paris", "weather in Rome", False),
        ("café crème", "café glacé", False),
        ("12 + 35 =", "12 + 36 =", False),
        ("f((x", "f(x", False),
        ("?", "!", False),
    ],
)
def test_near_copies(first, second, same):
    assert (near_copy_key(Prompt(first)) == near_copy_key(Prompt(second))) == same


def test_earlier_turns_count_and_the_ids_of_calls_do_not():
    def chat(name, call_id):
        call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": {}}}
        turns = (
            {"role": "assistant", "content": None, "tool_calls": [call]},
            {"role": "tool", "content": "ok"},
        )
        return near_copy_key(Prompt(messages=turns))

    assert chat("find", "a") == chat("find", "b") != chat("pay", "a")


def test_three_tenths_are_held_out_and_each_seed_holds_out_others():
    prompts = [Prompt(f"{a} {b} {c}") for a in "abcdefghijkl" for b in "abcdefghijkl" for c in "abcdefghijkl"]
    first, second = ({prompt.text for prompt in prompts if is_held_out(prompt, seed)} for seed in (0, 1))
    assert len(first) / len(prompts) == pytest.approx(0.3, abs=0.03)
    assert len(first & second) / len(prompts) == pytest.approx(0.09, abs=0.03)
