"""Which of a job's arguments count as secrets."""

import pytest

from tenure.supervisor.records.masking import masked, unmasked


@pytest.mark.parametrize(
    ("given", "shown"),
    [
        ("--hub_token abcdef12 --lr 3", "--hub_token *** --lr 3"),
        ("--db-password=x +wandb.api_key=0f3a", "--db-password=*** +wandb.api_key=***"),
        ("--clientSecret a=b --key 0123456789abcdef01", "--clientSecret *** --key ***"),
        ("hf_" + "a" * 34, "***"),
        ("--data s3://me:pass@bucket/x?sig=abc%3D&v=1", "--data s3://me:***@bucket/x?sig=***&v=1"),
        ('{"token":"abcdef12","n":1}', '{"token":"***","n":1}'),
    ],
)
def test_what_looks_like_a_secret_is_masked_and_can_be_put_back(given, shown):
    assert masked(given.split()) == masked(shown.split()) == shown.split()
    assert list(unmasked(shown.split(), [["--other"], given.split()])) == given.split()


def test_the_tokens_and_keys_of_training_are_no_secrets():
    arguments = [
        "--max_tokens",
        "1000000",
        "--tokenizer",
        "gpt2-medium",
        "--eos_token",
        "</s>",
        "--pad_token",
        "PADDING",
        "--num_token",
        "1000000",
        "--sort_key",
        "length",
        "--use_auth_token",
        "true",
        "--image_key",
        "observation.images",
        "--token_file",
        "/secrets/token",
        "--hub_token",
        "--push",
        "task-specific-learning-rate-sweep",
    ]
    assert masked(arguments) == arguments
