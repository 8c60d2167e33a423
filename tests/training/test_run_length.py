from types import SimpleNamespace

import pytest

from fusedet.training.optim import run_length


def trainer(max_epochs=10, max_steps=-1, accumulated=1, epoch=0, step=0):
    return SimpleNamespace(
        max_epochs=max_epochs,
        max_steps=max_steps,
        accumulate_grad_batches=accumulated,
        current_epoch=epoch,
        global_step=step,
    )


@pytest.mark.parametrize(
    ("settings", "steps", "epochs", "batches"),
    [
        ({}, 50, 10, 50),
        ({"max_steps": 99}, 50, 10, 50),
        ({"max_steps": 12}, 12, 3, 12),
        # Each epoch's last step has a single batch.
        ({"accumulated": 2}, 30, 10, 50),
        ({"accumulated": 2, "max_steps": 7}, 7, 3, 12),
        # Resumed after two epochs of 20 steps each.
        ({"max_steps": 46, "epoch": 2, "step": 40}, 16, 4, 16),
    ],
    ids=str,
)
def test_the_length_with_five_batches_per_epoch(settings, steps, epochs, batches):
    length = run_length(trainer(**settings), 5)
    assert (length.steps, length.epochs, length.batches) == (steps, epochs, batches)


def test_the_length_stays_as_an_epoch_goes_on():
    for batch in range(5):
        length = run_length(
            trainer(max_steps=7, accumulated=2, epoch=1, step=3 + batch // 2), 5, batch
        )
        assert (length.steps_done, length.steps) == (3 + batch // 2, 7)
