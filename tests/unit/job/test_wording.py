"""A message's advice can be typed as it stands, by a script's user and by a job file's."""

import pytest

import tenure
from tenure.job import wording
from tenure.job.errors import JobError
from tenure.supervisor.launch import parse_policy


@pytest.mark.parametrize(
    ("name", "value"), [("step_timeout", 90), ("on_bad_sample", "substitute"), ("standby", "warm")]
)
def test_the_advice_on_a_policy_sets_it_in_either_kind_of_run(name, value):
    in_a_job = eval(wording.policy(name, value).strip("`"), {"Policy": tenure.Policy})
    assert getattr(in_a_job, name) == value

    wording.use(is_script=True)
    flag, setting = wording.policy(name, value).strip("`").split()
    assert (flag, parse_policy([setting])) == ("--policy", {name: value})


@pytest.mark.parametrize("setting", ["retries=-1", "standby=hot", "keep_best=loss,min,0"])
def test_a_bad_policy_option_is_told_as_it_was_typed(setting):
    with pytest.raises(JobError, match=f"^--policy {setting}: ") as caught:
        parse_policy([setting])
    assert "Policy" not in str(caught.value)
