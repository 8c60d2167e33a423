import pytest
import torch

from fusedet.training.update import WeightAverage, frozen_copy


@pytest.mark.parametrize("kind", [float, torch.tensor])
@pytest.mark.parametrize(("step", "kept"), [(0, 0.1), (90, 0.91), (10**6, 0.99)])
def test_weights_and_statistics_are_averaged_and_the_decay_ramps_up(step, kept, kind):
    model = torch.nn.BatchNorm1d(1)
    averaged = frozen_copy(model)
    with torch.no_grad():
        model.weight.zero_()
        model.running_var.zero_()
    average = WeightAverage(averaged, model, 0.99)
    average.set_step(step)
    average.rate = kind(average.rate)
    average.update()
    assert (averaged.weight.item(), averaged.running_var.item()) == pytest.approx((kept, kept))
