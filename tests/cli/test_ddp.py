import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from fusedet.checkpoints.reader import read_checkpoint
from fusedet.runs.history import read_rows
from tests.cli.conftest import LEARNING, fusedet, metrics_of
from tests.configs import FEW_SHAPES, TINY
from tests.programs import REPOSITORY, run

# Seven images leave one rank with a copy of another's.
TRAIN = (
    REPOSITORY / "train.py",
    *TINY,
    *FEW_SHAPES,
    "data.shapes.val=7",
    "data.batch_size=2",
    "trainer=ddp",
)


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def by_lightning(folder, *overrides, **options):
    return run(sys.executable, *TRAIN, "trainer.devices=2", *overrides, cwd=folder, **options)


def by_torchrun(folder, *overrides):
    place = ("--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}")
    return run(
        sys.executable, "-m", "torch.distributed.run", *place, *TRAIN, *overrides, cwd=folder
    )


def as_slurm_would(folder, *overrides):
    """Two nodes with one task each."""
    job = {"SLURM_NTASKS": 2, "SLURM_NNODES": 2, "SLURM_NTASKS_PER_NODE": 1, "SLURM_LOCALID": 0}
    job |= {
        "SLURM_JOB_ID": 7,
        "SLURM_JOB_NAME": "fusedet",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": free_port(),
    }

    def task(rank):
        return run(
            sys.executable,
            *TRAIN,
            *overrides,
            cwd=folder,
            SLURM_PROCID=rank,
            SLURM_NODEID=rank,
            **job,
        )

    with ThreadPoolExecutor() as pool:
        return next(iter(list(pool.map(task, (0, 1)))))


@pytest.mark.slow
@pytest.mark.parametrize("launch", [by_lightning, by_torchrun, as_slurm_would])
def test_two_processes_share_one_run_and_count_each_image_once(tmp_path, launch):
    assert "on 2 x cpu" in launch(tmp_path, "trainer.sync_batchnorm=true", "optim.ema=0.9").stdout
    (run_dir,) = (tmp_path / "runs").iterdir()
    fusedet("eval", f"ckpt={run_dir}", "trainer.accelerator=cpu", "run_dir=alone")
    together, alone = metrics_of(run_dir), metrics_of(tmp_path / "alone")
    assert together["map"] == pytest.approx(alone["map"], abs=1e-6)
    assert together["map"] > 0
    assert read_rows(run_dir)[together["epoch"] - 1]["recall"] == pytest.approx(alone["recall"])
    assert f"<b>{alone['map50']:.3f}</b>" in (run_dir / "report.html").read_text()
    assert [row["objects"] for row in together["per_class"].values()] == [
        row["objects"] for row in alone["per_class"].values()
    ]


ONE_BLIND_RANK = """
import os, sys
from fusedet import cli
from fusedet.detection import Postprocess

if os.environ.get("LOCAL_RANK") == "1":
    Postprocess.suppress = lambda self, boxes, scores, nms: 0 * scores
cli.main(sys.argv[1:])
"""


@pytest.mark.slow
def test_a_rank_without_detections_beside_one_with_some(tmp_path):
    (tmp_path / "blind.py").write_text(ONE_BLIND_RANK)
    settings = (*TINY, *LEARNING, "trainer.devices=2", "run_dir=two")
    run(sys.executable, "blind.py", "train", *settings, cwd=tmp_path)
    fusedet("eval", "ckpt=two", "trainer.accelerator=cpu", "trainer.devices=2", "run_dir=one")
    assert 0 < metrics_of(tmp_path / "two")["map"] < metrics_of(tmp_path / "one")["map"]


UNLIKE_RANKS = """
import os, sys
from lightning.pytorch.strategies import DDPStrategy
from torch.autograd.graph import get_gradient_edge
from fusedet import cli
from fusedet.ops import switch

if os.environ.get("LOCAL_RANK") == "1":
    switch._faulty["cpu"] = {"basic_block": "hung"}

def configure_ddp(strategy, wrap=DDPStrategy.configure_ddp):
    # An accumulator that nothing holds is made anew each time, and so forgets its mark.
    trained = [p for p in strategy.model.parameters() if p.requires_grad]
    for parameter in trained:
        get_gradient_edge(parameter).node.metadata["older than DDP"] = True
    wrap(strategy)
    assert all(get_gradient_edge(p).node.metadata.get("older than DDP") for p in trained)

DDPStrategy.configure_ddp = configure_ddp
cli.main(sys.argv[1:])
"""


@pytest.mark.parametrize(("synchronized", "path"), [(True, "reference"), (False, "mixed")])
@pytest.mark.slow
def test_ranks_with_unlike_kernels_and_accumulators_from_the_main_stream(
    tmp_path, synchronized, path
):
    (tmp_path / "unlike.py").write_text(UNLIKE_RANKS)
    own = ("trainer.devices=2", f"trainer.sync_batchnorm={synchronized}", "run_dir=run")
    result = run(sys.executable, "unlike.py", "train", *TRAIN[1:], *own, cwd=tmp_path)
    assert result.stdout.count("Not every rank has the same fused kernels") == 1
    metrics = metrics_of(tmp_path / "run")
    assert (metrics["ops"], metrics["fallbacks"]) == (path, {"basic_block": "hung"})


@pytest.mark.slow
def test_ranks_without_detections_and_resuming(tmp_path):
    by_lightning(tmp_path, "model.postprocess.score_threshold=1", "run_dir=run")
    assert metrics_of(tmp_path / "run")["map"] == 0
    run(sys.executable, TRAIN[0], "resume=run", "trainer.max_epochs=2", cwd=tmp_path)
    assert read_checkpoint(tmp_path / "run" / "checkpoints" / "last.ckpt").finished_epochs == 2


@pytest.mark.slow
def test_a_diverging_rank_stops_them_all(tmp_path):
    result = by_lightning(
        tmp_path, "optim=sgd", "optim.lr=1e30", "trainer.gradient_clip_val=null", check=False
    )
    assert result.returncode != 0
    assert "Lower optim.lr" in result.stderr
    assert "Traceback" not in result.stderr


def test_started_processes_that_the_trainer_would_not_use_are_refused(monkeypatch, capsys):
    for name, value in {
        "TORCHELASTIC_RUN_ID": "x",
        "WORLD_SIZE": "2",
        "LOCAL_WORLD_SIZE": "2",
        "RANK": "0",
        "LOCAL_RANK": "0",
    }.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(SystemExit):
        fusedet("train", *TINY, *FEW_SHAPES)
    assert "2 processes were started, but" in capsys.readouterr().err
