"""`tenure replace --set` changes one argument, and a script that objects is quoted."""

import pytest

from harness import Lab

TOKEN = "hf_" + "a1" * 12
SCRIPT = """
    import argparse, os, sys, time
    import torch

    parser = argparse.ArgumentParser()
    parser.add_argument("--learning-rate", type=float, default=0.1)
    parser.add_argument("--token")
    parser.add_argument("--data", default="here")
    args = parser.parse_args()
    assert args.token.endswith("a1")
    if args.data != "here" and os.environ["RANK"] == "1":
        if args.data == "said":
            sys.exit(f"no data for {args.token}")
        print("the data has moved", file=sys.stderr)
        sys.exit(4)
    weight = torch.nn.Parameter(torch.ones(1))
    optimizer = torch.optim.SGD([weight], lr=args.learning_rate)
    for step in range(10**6):
        weight.sum().backward()
        optimizer.step()
        time.sleep(0.02)
"""


@pytest.mark.preloaded
def test_one_argument_is_set_and_a_complaint_is_shown_from_any_rank(tmp_path):
    with Lab(tmp_path) as lab:
        script = lab.write(SCRIPT, "train.py")
        lab.start(script, "--ranks", 2, "--", "--token", TOKEN, command="run")
        lab.until(lambda status: status["step"])

        result = lab.client.replace(set={"learning_rate": 0.5}).wait(60)
        change, timing = result["message"].splitlines()
        assert change == "learning_rate: default → 0.5; optimizer lr: 0.1 → 0.5"
        assert f"took over after step {result['step']}" in timing

        def refusal(setting):
            return lab.tenure("replace", "--set", setting, expect=1).stdout

        assert "did you mean learning_rate?" in refusal("lerning_rate=1")
        assert "argument --learning-rate: invalid float value: 'x'" in refusal("learning_rate=x")
        said = refusal("data=said")
        assert "rank 1" in said and "no data for ***" in said and "sys.exit" not in said
        assert "  the data has moved\n" in refusal("data=printed")
        again = lab.tenure("replace", "--set", "learning-rate=0.5").stdout
        assert "nothing changed: learning-rate has that value already" in again
        assert lab.client.status()["args"] == ["--token", "***", "--learning-rate", "0.5"]
