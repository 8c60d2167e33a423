import pytest

from fusedet.ops import switch
from fusedet.ops._norm import norm
from tests.cli.conftest import fusedet


@pytest.mark.slow
def test_a_healthy_machine(capsys):
    fusedet("doctor")
    printed = capsys.readouterr().out
    for text in ("torch", "C++", "Cache", "basic_block", "bfloat16", "Every kernel agrees"):
        assert text in printed


def test_a_slightly_wrong_kernel_is_found(monkeypatch, capsys):
    apply_norm = norm.apply_norm

    def slightly_wrong(*arguments, **options):
        y, mask = apply_norm(*arguments, **options)
        return y * 1.0001, mask

    monkeypatch.setattr(norm, "apply_norm", slightly_wrong)
    with pytest.raises(SystemExit, match="1"):
        fusedet("doctor")
    assert "WRONG" in capsys.readouterr().out


def test_a_missing_compiler_is_explained(monkeypatch, capsys):
    monkeypatch.setattr(switch, "_failures", {})
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(SystemExit, match="1"):
        fusedet("doctor")
    assert "CXX names no-such-compiler" in capsys.readouterr().out
