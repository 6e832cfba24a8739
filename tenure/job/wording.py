"""The words of a message that depend on the kind of run: a script's, or a job file's.

A script's user types `tenure run`, has no `train`, `run.keep` or `Policy(...)`, and should not be
told of them. A process serves one run, so it is told the kind once, and any message then asks here:

    f"fix {wording.program()}, or set {wording.policy('step_timeout', 'SECONDS')}"

Ask when the message is made, and not as a module is imported. Nothing but words may depend on this.
"""

_is_script = False


def use(*, is_script: bool) -> None:
    """Sets the kind of run for this process and its forks. Until then it is a job file's."""
    global _is_script
    _is_script = is_script


def pick(*, job: str, script: str) -> str:
    """Returns the one of two texts that applies to this run."""
    return script if _is_script else job


def program() -> str:
    """Returns what the user's code is called: "the job" or "the script"."""
    return pick(job="the job", script="the script")


def start_command() -> str:
    """Returns the command that starts or continues this run, in backticks."""
    return pick(job="`tenure start`", script="`tenure run`")


def policy(name: str, value: object) -> str:
    """Returns how the user gives a field of the policy a value, in backticks.

    A value in capitals, such as "SECONDS", stands for one that the user chooses.
    """
    written = value if isinstance(value, str) and value.isupper() else repr(value)
    return pick(job=f"`Policy({name}={written})`", script=f"`--policy {name}={value}`")
