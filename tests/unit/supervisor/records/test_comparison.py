"""A comparison of two runs' code shows what differs, and none of their secrets."""

from tenure.actors.template.code import Code, ModuleSource
from tenure.job.summary import JobSummary
from tenure.supervisor.records.comparison import RecordedCode, file_differences
from tenure.supervisor.records.folder import RunFolder
from tenure.supervisor.records.history import History, Stretch
from tenure.supervisor.records.provenance import Provenance, record_of


def recorded(home, name, secret):
    texts = {"train": f'RATE = "{name}"\napi_key = "{secret}1"\n', "keys": f"{secret}\n"}
    sources = {}
    for module, text in texts.items():
        (path := home / f"{module}.py").write_text(text)
        path.chmod(0o600 if module == "keys" else 0o644)
        sources[module] = ModuleSource(module, str(path), text.encode())
    code = Code(str(home / "train.py"), args=("--token", f"{secret}2"), sources=sources)
    folder = RunFolder(home / name)
    Provenance(folder).write("tag", record_of(code, 1, JobSummary.of_script(), False), code, {})
    History([Stretch(0, False, "tag", None, 1, 1)]).write(folder)
    return RecordedCode(folder, name)


def test_secrets_and_private_files_stay_masked(tmp_path):
    first, other = recorded(tmp_path, "a", "hushhush"), recorded(tmp_path, "b", "whisper")
    program, private = file_differences(first, other)
    assert '-RATE = "a"' in program.diff and '+api_key = "***"' in program.diff
    assert (private.file, private.diff) == ("keys.py", None)
    shown = repr((program, private, first.args, other.args))
    assert "hushhush" not in shown and "whisper" not in shown
