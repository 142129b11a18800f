import json

from . import past_limits
from .processes import run


def test_a_request_past_a_limit_is_refused_in_little_time_and_memory():
    result = run(past_limits.__file__, CUDA_VISIBLE_DEVICES="")
    assert result.returncode == 0, result.stderr
    capped, *outcomes = json.loads(result.stdout)
    assert "MemoryError" in capped
    wrong = [
        (message, outcome)
        for (_, message), outcome in zip(past_limits.REQUESTS, outcomes, strict=True)
        if not (outcome.startswith("refused") and message in outcome)
    ]
    assert not wrong
