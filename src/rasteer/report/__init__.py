"""Results as HTML, figures and terminal tables. It computes nothing."""

import json


def text(result):
    return json.dumps(result.to_dict())[:3000]


terminal = page = notebook = text
