"""A patch's side effects: on the user's text, on HumanEval, and on lm-eval's tasks."""
