import pytest

from fxgraft.cli.main import main


def test_plugins_lists_origins_hooks_order_options_and_failures(site, monkeypatch, capsys):
    site.install("broken", "import no_such_module")
    site.install("unwanted", "")
    monkeypatch.setenv("FXGRAFT_OPTIONS", "chunking.chunk_bytes=1MiB, disable=unwanted")
    assert main(["plugins"]) == 0
    output = capsys.readouterr().out
    for expected in (
        "1. chunking  fxgraft",
        "propagate_chunk, propagate_scale",
        "chunking.chunk_bytes = 1048576",
        "joint: remat_policy",
        "broken 1.0, failed: failed to import: ModuleNotFoundError",
        "unwanted 1.0, disabled",
    ):
        assert expected in output


@pytest.mark.parametrize("command", ["plugins", "demo"])
def test_a_bad_option_is_one_line_and_exit_code_2(command, monkeypatch, capsys):
    monkeypatch.setenv("FXGRAFT_OPTIONS", "disable=chunkin")
    assert main([command]) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert "Did you mean 'chunking'" in line


def test_a_folder_that_is_no_model_is_named(tmp_path, capsys):
    assert main(["demo", "--model", str(tmp_path)]) == 2
    assert f"cannot load '{tmp_path}'" in capsys.readouterr().err


def test_more_tokens_than_the_model_takes_are_refused(tmp_path, capsys):
    from cases.loss_heads import _gpt2

    _gpt2(16, 8, 32).save_pretrained(tmp_path)
    assert main(["demo", "--model", str(tmp_path)]) == 2
    assert "at most 16 tokens" in capsys.readouterr().err


def test_the_demo_trains_within_a_budget(tmp_path, capsys, no_codegen):
    from cases.loss_heads import _gpt2

    _gpt2(16, 8, 32).save_pretrained(tmp_path)
    arguments = ["--model", str(tmp_path), "--tokens=8", "--steps=1", "--budget=min"]
    assert main(["demo", *arguments]) == 0
    assert "planned this graph for" in capsys.readouterr().out
