import pytest
from torch import nn

import steptape
import steptape.torch


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("STEPTAPE_LEVEL", "modules")


def options_used(path, **given):
    steptape.torch.record(path, nn.ReLU(), **given).close()
    return steptape.open(path).attempts[-1].options


def test_the_call_beats_variables_and_those_beat_the_file(path, tmp_path, monkeypatch):
    (tmp_path / "steptape.toml").write_text('every = 2\nstart-step = 3\nkeep = ["a"]\nkeep_steps = [1, 5]\n')
    monkeypatch.setenv("STEPTAPE_EVERY", "4")
    monkeypatch.setenv("STEPTAPE_KEEP", "b, c")
    used = options_used(path, every=8)
    assert [used[name] for name in ("every", "keep", "start_step", "keep_steps")] == ["8", "b c", "3", "1|5"]


@pytest.mark.parametrize(
    ("text", "keep"), [('["a,b"]', "a,b"), ('[ "a", "b" ]', "a b"), ("[]", ""), ("[ab],c", "[ab] c")]
)
def test_a_variable_may_be_a_json_list(path, monkeypatch, text, keep):
    monkeypatch.setenv("STEPTAPE_KEEP", text)
    assert options_used(path).get("keep", "") == keep


def test_a_variable_turns_recording_off(path, monkeypatch):
    monkeypatch.setenv("STEPTAPE_ENABLED", "No")
    steptape.torch.record(path, nn.ReLU()).close()
    assert not path.exists()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_a_file_reads_the_same_however_it_was_saved(path, tmp_path, encoding, ending):
    (tmp_path / "my.toml").write_bytes(f'# Größe{ending}keep =\xa0"größe"{ending}every = 2'.encode(encoding))
    used = options_used(path, config="my.toml")
    assert (used["keep"], used["every"]) == ("größe", "2")


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_a_file_that_is_not_utf8_is_named(path, tmp_path, encoding):
    (tmp_path / "steptape.toml").write_text('keep = "größe"', encoding=encoding)
    with pytest.raises(ValueError, match=r"steptape\.toml: it is not UTF-8 text\. Save it as UTF-8"):
        options_used(path)


def test_a_tilde_in_the_paths_of_configurations(path, tmp_path, monkeypatch):
    (home := tmp_path / "home").mkdir()
    (home / "my.toml").write_text('dump_config = "~/dump.json"')
    (home / "dump.json").write_text('{"common_dump_settings": {}}')
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.setenv("STEPTAPE_CONFIG", "~/my.toml")
    assert options_used(path)["dump_config"] == str(home / "dump.json")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("evry = 2", "steptape.toml: there is no option 'evry'. Did you mean every"),
        ('strict = "no"', "steptape.toml: strict is 'no', and must be true or false"),
        ("every = ", r"steptape.toml: Invalid value"),
        ("every = 0", "every is 0"),
    ],
)
def test_a_wrong_file_is_named(path, tmp_path, text, message):
    (tmp_path / "steptape.toml").write_text(text)
    with pytest.raises(ValueError, match=message):
        options_used(path)


def test_wrong_variables_are_named(path, monkeypatch, capsys):
    monkeypatch.setenv("STEPTAPE_KEEP_STEP", "1")
    monkeypatch.setenv("STEPTAPE_CACHE", "elsewhere")
    options_used(path)
    assert capsys.readouterr().err.splitlines() == [
        "steptape: STEPTAPE_KEEP_STEP is no option, and is ignored. Did you mean STEPTAPE_KEEP_STEPS?"
    ]
    monkeypatch.setenv("STEPTAPE_EVERY", "often")
    with pytest.raises(ValueError, match="STEPTAPE_EVERY is 'often', and must be a whole number"):
        options_used(path)
