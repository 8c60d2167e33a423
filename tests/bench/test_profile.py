import pytest
import torch

from fusedet import ops
from fusedet.bench import profile


def test_a_convolutions_work_is_counted_forward_and_backward():
    x = torch.randn(2, 8, 6, 6, dtype=torch.bfloat16, requires_grad=True)
    weight = torch.randn(4, 8, 3, 3, dtype=torch.bfloat16, requires_grad=True)
    with profile.Profile() as counted:
        ops.conv2d(x, weight).sum().backward()
    assert counted.kinds["Matrix products"].multiply_adds == 3 * (2 * 4 * 4 * 4) * (8 * 3 * 3)


@pytest.mark.slow
def test_the_table(capsys, monkeypatch):
    monkeypatch.setattr(profile, "_MATRIX_SIDE", 64)
    profile.main(["ssd_resnet_dw", "--batch=2", "--size=64", "--rounds=1"])
    (row,) = (line for line in capsys.readouterr().out.splitlines() if "Depthwise" in line)
    assert "% (memory)" in row
